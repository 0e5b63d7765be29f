"""The task with CPUs in the place of GPUs. Its ranks are started by ESPnet, as `--ngpu 2` starts them."""

from espnet2_aac.tasks.aac import AACTask


class TwoCpus(AACTask):
    @classmethod
    def count_devices(cls):
        return 2

    @classmethod
    def main_worker(cls, args):
        args.ngpu = 0
        super().main_worker(args)
