"""On the rehearsal's PYTHONPATH, this points each process at the stand-ins of Zenodo and GitHub.

The product has no setting for that, since it would be a way around the checksums.
"""

import json
import os
import sys
from importlib.machinery import PathFinder

_STAND_INS = json.loads(os.environ["REHEARSAL_STAND_INS"])


def _redirect_clotho(module):
    for name in module.REMOTES:
        checksum = _STAND_INS["md5"].get(name, "not served")
        module.REMOTES[name] = module.Remote(f"{_STAND_INS['address']}/{name}", f"md5:{checksum}")


def _redirect_detector(module):
    module._RELEASES = _STAND_INS["address"]
    module._SHA256[module.FLUENCY_DETECTOR] = _STAND_INS["detector_sha256"]


def _shorten_surveys(module):
    """Stage 1 reckons the disk from the lengths of the real clips."""
    read_surveys = module.read_surveys

    def read_with_our_lengths(lines):
        survey = read_surveys(lines)
        survey.sets = {name: (clips, _STAND_INS["mean_seconds"]) for name, (clips, _) in survey.sets.items()}
        return survey

    module.read_surveys = read_with_our_lengths


_REDIRECTS = {
    "espnet2_aac.corpora.clotho": _redirect_clotho,
    "espnet2_aac.corpora": _shorten_surveys,
    "espnet2_aac.text_models.fluency": _redirect_detector,
}


class _RedirectOnImport:
    """Importing those modules here would add to the time of every process."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in _REDIRECTS:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_redirect(module):
            execute(module)
            _REDIRECTS[name](module)

        spec.loader.exec_module = execute_and_redirect
        return spec


sys.meta_path.insert(0, _RedirectOnImport)
