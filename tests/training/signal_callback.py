import os
import signal

from lightning import Callback


class SignalSender(Callback):
    """Sends the signals `names` to this process in one epoch, on one rank."""

    def __init__(self, names, epoch=3, rank=0):
        self.names, self.epoch, self.rank = names, epoch, rank

    def on_train_epoch_start(self, trainer, module):
        if (trainer.current_epoch, trainer.global_rank) == (self.epoch, self.rank):
            for name in self.names:
                os.kill(os.getpid(), getattr(signal, name))


def format_signal_override(*names, epoch=3, rank=0):
    arguments = f"names:[{','.join(names)}],epoch:{epoch},rank:{rank}"
    return f"+callbacks.sender={{_target_:{__name__}.SignalSender,{arguments}}}"
