"""The private torch APIs that dpfast uses, so that a torch upgrade has one folder to check.

Each belongs to a `Feature`, which says what happens on a release that lacks it.
"""

from .autograd import *
from .compiler import *
from .cuda import *
from .fallback import *
from .graphs import *
from .modes import *
from .modules import *
from .operators import *
from .subclass import *
from .tensors import *
