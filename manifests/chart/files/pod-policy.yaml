# Written by `make manifests` from webhook/install. Do not edit.
failurePolicy: Fail
matchConstraints:
  resourceRules:
  - apiGroups:
    - ""
    resources:
    - pods
    apiVersions:
    - v1
    operations:
    - CREATE
    - UPDATE
    - DELETE
    scope: '*'
matchConditions:
- name: is-podwright
  expression: request.userInfo.username == 'system:serviceaccount:INSTALL_NAMESPACE:ACCOUNT_NAME'
validations:
- expression: request.operation != 'CREATE' || (request.namespace == 'INSTALL_NAMESPACE' && object.metadata.?labels[?'app.kubernetes.io/name'].orValue('') == 'podwright-placeholder' && object.spec.?priorityClassName.orValue('') == 'podwright-placeholder' || object.metadata.?labels[?'podwright.dev/moving'].hasValue() && object.metadata.?labels[?'podwright.dev/moving'] == object.metadata.?labels[?'pod-template-hash'] && object.metadata.?ownerReferences.orValue([]).exists(o, o.apiVersion == 'apps/v1' && o.kind == 'Deployment' && o.?controller.orValue(false)) && object.metadata.?ownerReferences.orValue([]).exists(o, o.apiVersion == 'apps/v1' && o.kind == 'ReplicaSet'))
  message: Podwright may not create a pod that is neither a standby nor a placeholder
- expression: request.operation != 'CREATE' || (request.namespace == 'INSTALL_NAMESPACE' && object.metadata.?labels[?'app.kubernetes.io/name'].orValue('') == 'podwright-placeholder' && object.spec.?priorityClassName.orValue('') == 'podwright-placeholder' || !(request.namespace in ['kube-system', 'INSTALL_NAMESPACE']))
  message: Podwright may not create a standby in kube-system or the install namespace
- expression: request.operation != 'CREATE' || (!has(object.spec.nodeName))
  message: Podwright may not create a pod with a nodeName
- expression: request.operation != 'UPDATE' || (object.spec == oldObject.spec)
  message: Podwright may not change a pod's spec
- expression: request.operation != 'UPDATE' || (object.metadata.?finalizers == oldObject.metadata.?finalizers)
  message: Podwright may not change a pod's finalizers
- expression: request.operation != 'UPDATE' || ([object, oldObject].all(pod, pod.metadata.?labels.orValue({}).all(k, k in ['pod-template-hash', 'podwright.dev/moving'] || object.metadata.?labels[?k] == oldObject.metadata.?labels[?k])))
  message: Podwright may not change a pod's other labels
- expression: request.operation != 'UPDATE' || ([object, oldObject].all(pod, pod.metadata.?annotations.orValue({}).all(k, k in ['controller.kubernetes.io/pod-deletion-cost', 'podwright.dev/deletion-cost', 'podwright.dev/move-to'] || object.metadata.?annotations[?k] == oldObject.metadata.?annotations[?k])))
  message: Podwright may not change a pod's other annotations
- expression: request.operation != 'UPDATE' || (!object.metadata.?labels[?'podwright.dev/moving'].hasValue() || object.metadata.?labels[?'podwright.dev/moving'] == oldObject.metadata.?labels[?'podwright.dev/moving'])
  message: Podwright may not set the label podwright.dev/moving
- expression: request.operation != 'UPDATE' || (!object.metadata.?annotations[?'podwright.dev/move-to'].hasValue() || object.metadata.?annotations[?'podwright.dev/move-to'] == oldObject.metadata.?annotations[?'podwright.dev/move-to'])
  message: Podwright may not set the annotation podwright.dev/move-to
- expression: 'request.operation != ''UPDATE'' || (object.metadata.?labels[?''pod-template-hash''] == (oldObject.metadata.?labels[?''podwright.dev/moving''].hasValue() && !object.metadata.?labels[?''podwright.dev/moving''].hasValue() ? oldObject.metadata.?labels[?''podwright.dev/moving''] : oldObject.metadata.?labels[?''pod-template-hash'']))'
  message: Podwright may not change a pod's revision
- expression: 'request.operation != ''UPDATE'' || (oldObject.metadata.?labels[?''podwright.dev/moving''].hasValue() && !object.metadata.?labels[?''podwright.dev/moving''].hasValue() ? object.metadata.?ownerReferences.orValue([]).map(o, [o.apiVersion, o.kind, o.name, o.uid]) == oldObject.metadata.?ownerReferences.orValue([]).filter(o, o.kind != ''Deployment'').map(o, [o.apiVersion, o.kind, o.name, o.uid]) && object.metadata.?ownerReferences.orValue([]).exists(o, o.kind == ''ReplicaSet'' && o.?controller.orValue(false)) : object.metadata.?ownerReferences.orValue([]) == oldObject.metadata.?ownerReferences.orValue([]))'
  message: Podwright may not change a pod's ownerReferences, except to end a move
- expression: request.operation != 'DELETE' || (request.namespace == 'INSTALL_NAMESPACE' && oldObject.metadata.?labels[?'app.kubernetes.io/name'].orValue('') == 'podwright-placeholder' && oldObject.spec.?priorityClassName.orValue('') == 'podwright-placeholder' || !has(oldObject.spec.nodeName) && oldObject.metadata.?annotations[?'podwright.dev/claim'].hasValue())
  message: Podwright may not delete a pod, except a placeholder or an unscheduled pod with a host IP
