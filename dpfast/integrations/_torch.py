"""Private torch APIs."""

import torch

no_subclass_function = torch._C.DisableTorchFunctionSubclass
