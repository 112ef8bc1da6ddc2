import signal
import sys

from tensorret.cli import main


def test_ctrl_c_that_a_library_turns_into_another_error_gives_no_traceback(monkeypatch, capsys):
    def library(argv, own_process):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ValueError("could not determine the shape") from None

    monkeypatch.setattr(main, "_run", library)
    monkeypatch.setattr(sys, "argv", ["tensorret"])
    before = signal.getsignal(signal.SIGINT)
    assert main.main() == main.INTERRUPTED
    assert "Interrupted" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is before
