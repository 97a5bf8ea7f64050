"""The CEL expressions of the ValidatingAdmissionPolicy."""
