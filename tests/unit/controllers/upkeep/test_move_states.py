import pytest

from webhook.controllers.upkeep.move_states import FINAL_STATES, MoveEvent, MoveState, get_next_state

# The next state for each event (row) in each state (column). A dot means that the state does not change.
TABLE = """
                   SCHEDULING    STARTING      HANDING_OVER       AWAITING_DELETION  ROLLING_BACK  EVICTED  DONE  UNDONE
STOP_REQUESTED     ROLLING_BACK  ROLLING_BACK  ROLLING_BACK       .                  .             .        .     .
WORKLOAD_CHANGED   ROLLING_BACK  ROLLING_BACK  .                  .                  .             UNDONE   .     .
OLD_POD_DELETED    HANDING_OVER  HANDING_OVER  .                  DONE               .             .        .     .
OTHER_POD_DELETED  .             .             .                  ROLLING_BACK       .             .        .     .
NEW_POD_DELETED    ROLLING_BACK  ROLLING_BACK  .                  ROLLING_BACK       .             .        .     .
NEW_POD_SCHEDULED  STARTING      .             .                  .                  .             .        .     .
NEW_POD_REJECTED   ROLLING_BACK  ROLLING_BACK  .                  .                  .             UNDONE   .     .
NEW_POD_READY      .             HANDING_OVER  .                  .                  .             DONE     .     .
TIMED_OUT          ROLLING_BACK  ROLLING_BACK  .                  ROLLING_BACK       .             UNDONE   .     .
WRITE_SUCCEEDED    .             .             AWAITING_DELETION  .                  UNDONE        .        .     .
WRITE_FAILED       .             .             ROLLING_BACK       .                  .             .        .     .
"""
STATE_NAMES, *ROWS = map(str.split, TABLE.strip().splitlines())
EXPECTED_NAMES = {row[0]: dict(zip(STATE_NAMES, row[1:], strict=True)) for row in ROWS}


@pytest.mark.parametrize("event", list(MoveEvent), ids=lambda event: event.name)
@pytest.mark.parametrize("state", list(MoveState), ids=lambda state: state.name)
def test_get_next_state_matches_table(state, event):
    expected_name = EXPECTED_NAMES[event.name][state.name]
    assert get_next_state(state, event) is (state if expected_name == "." else MoveState[expected_name])


@pytest.mark.parametrize("state", list(MoveState), ids=lambda state: state.name)
def test_every_state_ends_through_timeouts_and_successful_writes(state):
    for _ in MoveState:
        state = get_next_state(get_next_state(state, MoveEvent.TIMED_OUT), MoveEvent.WRITE_SUCCEEDED)
    assert state in FINAL_STATES
