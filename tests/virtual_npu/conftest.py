"""These tests need the environment that `run` makes, so a plain `pytest` leaves them out."""

import os

if os.environ.get("NPUFUSE_VIRTUAL_NPU"):
    from virtual_npu.fixtures import *  # noqa: F403
else:
    collect_ignore_glob = ["*"]
