from mmengine.logging import print_log  # noqa: TID251

from densevit.console import Progress, quiet, say, table, warn
from densevit.engine.logs import quiet_logger


def test_a_table_keeps_users_text_and_lines_up():
    name = "[bold]:cat:\x1b[0m" + "x" * 300
    lines = table([["class", "n"], [name, "1"], ["猫", "1,000"]], numeric=True).splitlines()
    assert lines[2] == "| [bold]:cat:\\x1b[0m" + "x" * 300 + " |     1 |"
    assert [len(line) for line in lines] == [len(lines[0])] * 3 + [len(lines[0]) - 1]  # 猫 is two cells wide


def test_progress_is_whole_lines_and_short_work_has_none(tmp_path, capsys):
    quiet_logger("test", log_file=str(tmp_path / "log"))
    assert list(Progress("ab", "letter")) == list(Progress("ab", "100% {n}", seconds=0)) == ["a", "b"]
    out, err = capsys.readouterr()
    assert [line.split("  ")[0] for line in out.split("\n")] == ["100% {n} 1/2", "100% {n} 2/2", ""]
    assert "\r" not in out and not err and "2/2" in (tmp_path / "log").read_text()


def test_the_console_has_ours_and_the_users_and_the_log_has_all(tmp_path, capsys):
    logger = quiet_logger("test", log_file=str(tmp_path / "log"))
    say("ours")
    logger.info("a hook's")
    print_log("a host's", "current")
    with quiet():
        say("100% hushed")
        warn("careful")
    assert capsys.readouterr().out.splitlines() == ["ours", "a hook's", "Warning: careful"]
    assert all(text in (tmp_path / "log").read_text() for text in ("ours", "a host's", "100% hushed"))
