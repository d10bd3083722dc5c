from real_processes import CONTEXT, PATIENCE
from signal_after_sessions import release_two_sessions_and_take_a_signal


def test_a_process_survives_a_signal_after_its_exports_are_released():
    process = CONTEXT.Process(target=release_two_sessions_and_take_a_signal)
    process.start()
    process.join(PATIENCE)
    assert process.exitcode == 0
