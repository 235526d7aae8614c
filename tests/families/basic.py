from functools import partial

from tests.checkpoints import KINDS, write_checkpoint
from tests.families import Family

FAMILIES = [Family(kind, partial(write_checkpoint, kind)) for kind in KINDS]
