"""Record what a release writes: a finished run, an interrupted run and a study.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/past/record.py tests/past/written_by_RELEASE.zip

It uses the current import paths, so run the copy in that release's checkout.
"""

import json
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from ignite.engine import Events
from monai.bundle import create_workflow

from monai_ext import BUNDLES_DIR
from monai_ext.datasets.phantoms import write_phantoms
from monai_ext.handlers import ProgressLogger, checkpoints
from monai_ext.study.executors import LocalExecutor
from monai_ext.study.runner import run_study

TINY = {"features": [4, 8], "grid": 32, "epochs": 3, "network_def#locator_features": [2, 4]}
CONVERGING = {"features": [8, 16], "grid": 32, "epochs": 30, "network_def#locator_features": [4, 8, 16]}


def run_config(config, **settings):
    create_workflow(config_file=str(config), **settings).run()


def run_until_interrupted(action):
    def interrupt():
        raise KeyboardInterrupt

    def attach(self, trainer):
        trainer.add_event_handler(Events.EPOCH_STARTED(once=2), interrupt)

    with patch.object(ProgressLogger, "attach", attach), suppress(KeyboardInterrupt):
        action()


def finish_one_job(self, jobs, *_):
    jobs[0]()
    run_until_interrupted(jobs[1])


def record_outputs(root):
    checkpoints.MIN_TRAIN_TO_SAVE_RATIO = 0
    data, config = str(write_phantoms(root / "data", count=6)), BUNDLES_DIR / "unet_tsd/configs/train.json"
    run_config(config, dataset_dir=data, output_dir=str(root / "finished"), learning_rate=0.01, **CONVERGING)
    run_config(root / "finished/configs/evaluate.json")
    run_until_interrupted(
        lambda: run_config(config, dataset_dir=data, output_dir=str(root / "interrupted"), **TINY)
    )
    with patch.object(LocalExecutor, "run", finish_one_job):
        run_study(data, root / "study", bundles=["unet", "unet_tsol"], seeds=[0], settings=TINY)


def write_archive(root, archive):
    """Zip `root` without images, replacing its path with /ROOT.

    The image digests are dropped, since the tests regenerate the phantoms and rounding varies by CPU.
    """
    for path in root.rglob("run.json"):
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "digests"}))
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_LZMA) as packed:
        for path in sorted(path for path in root.rglob("*") if path.is_file()):
            name = path.relative_to(root)
            if not {"data", "logs", "masks", "index.html", ".lock", "digests.json"}.intersection(name.parts):
                content = path.read_bytes()
                packed.writestr(str(name), content.replace(bytes(root), b"/ROOT"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_dir:
        record_outputs(Path(temporary_dir))
        write_archive(Path(temporary_dir), sys.argv[1])
