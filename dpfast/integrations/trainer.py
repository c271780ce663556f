"""The Hugging Face Trainer, and trl's subclasses of it, on several lanes with the losses and gradients of one device.

The Trainer's own arithmetic for several GPUs is right only for full batches of some models. So it is shown one device
with a large batch, and a model that returns that batch's loss.
"""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import warn
from ..inputs import signature_of
from ..report import Report
from ..wrapper import TorchDataParallel
from .guard import UnknownReleaseError, is_before, require_members
from .labelled import call_labelled, wrap_labelled
from .redirect import Redirect, redirected

_GENERATORS = "rng_state_lanes.pth"
_LOWEST = "4.36"  # the first release of transformers that has all of these
_REPLACED = ("_train_batch_size", "_wrap_model", "model_wrapped", "_save_rng_state", "_load_rng_state")
_OWN_OPTIONS = ("scalars", "output_device")
_PENDING = "_dpfast_pending"
# Arguments of `generate` that may address rows by their place in the whole batch, or keep state of their own.
_ROW_AWARE = ("prefix_allowed_tokens_fn", "logits_processor", "stopping_criteria", "streamer", "assistant_model")


def use_in_trainer(trainer: Any, **options: Any) -> None:
    """Make a `transformers.Trainer` train, evaluate and predict through `FastDataParallel(model, **options)`.

    A batch has `per_device_train_batch_size` rows for each of `device_ids`. `trainer.model` stays the bare model, and
    `trainer.model_wrapped.report()` describes the run.
    """
    _check(trainer, options)
    args = trainer.args
    if options.get("device_ids") is None:
        options["device_ids"] = [args.device] if args.device.type == "cpu" else range(torch.cuda.device_count())
    lanes = _check_lanes(trainer, options)
    signature_of(trainer.model, "forward").check(options.get("in_dims"), "forward")

    args._n_gpu = len(lanes)  # which sets the batch sizes
    trainer._train_batch_size = args.train_batch_size
    # The cached value of args.device, otherwise always GPU 0. Older releases keep it under the second name.
    vars(args).update(dict.fromkeys(vars(args).keys() & {"_setup_devices", "__cached__setup_devices"}, lanes[0]))
    if lanes[0].index:  # accelerate would put each batch on GPU 0
        trainer.accelerator.device_placement = False
    trainer._wrap_model = _Wrapping(trainer, options)
    trainer.model_wrapped = trainer._wrap_model(trainer.model)
    for name in _counting_methods():
        setattr(trainer, name, _as_one_device(args, getattr(trainer, name)))
    if getattr(args, "predict_with_generate", None) is not None:
        trainer.prediction_step = functools.partial(_generating_on_lanes, trainer, trainer.prediction_step)
    if gpus := [lane for lane in dict.fromkeys(lanes) if lane.type == "cuda"]:
        trainer._save_rng_state = functools.partial(_save_generators, trainer._save_rng_state, gpus)
        trainer._load_rng_state = functools.partial(_load_generators, trainer._load_rng_state, gpus)


def _counting_methods() -> tuple[str, ...]:
    """The Trainer's methods that scale by the number of GPUs."""
    if is_before("transformers", "4.46"):
        return ("compute_loss",)
    return "compute_loss", "get_batch_samples" if is_before("transformers", "4.57") else "_get_num_items_in_batch"


class TrainerModel(TorchDataParallel):
    """What the Trainer calls. It is an `nn.DataParallel` because that is what accelerate knows how to unwrap."""

    def __init__(self, module: nn.Module, prepared: nn.Module, label_names: Collection[str], **options: Any) -> None:
        nn.Module.__init__(self)
        self.module = module
        # No child, or each weight would be in the state dict twice.
        vars(self)["_lanes"] = wrap_labelled(prepared, label_names, options)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return call_labelled(self._lanes, args, kwargs)

    def generate_on_lanes(self, *args: Any, **kwargs: Any) -> Any:
        """Rows that end early are filled as `generate` fills them."""
        configs = (kwargs.get("generation_config"), self.module.generation_config)
        names = ("pad_token_id", "eos_token_id")
        ids = (value for name in names for value in (kwargs.get(name), *(getattr(c, name, None) for c in configs)))
        filler = next((int(torch.as_tensor(value).flatten()[0]) for value in ids if value is not None), None)
        options = {"pad_value": filler, "outputs": "gathered", "in_dims": self._lanes._options.in_dims}
        return self._lanes.method("generate", **options)(*args, **kwargs)

    def report(self) -> Report:
        """What the calls did on each lane, and what could be better."""
        return self._lanes.report()

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self._lanes if name in ("device_ids", "output_device", "dim") else self.module, name)


class _Wrapping:
    """Stands in for `Trainer._wrap_model`. Training and evaluation share one wrapper, and so one set of replicas."""

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self._trainer, self._options = trainer, options
        self._wrapper: TrainerModel | None = None

    def __call__(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> TrainerModel:
        trainer = self._trainer
        model = model.module if isinstance(model, TrainerModel) else model
        if self._wrapper is None or self._wrapper.module is not model:  # model_init makes a new one for each run
            _turn_off_hub_kernels(model)
            model.to(trainer.args.device)
            # The Trainer skips this for a wrapped model, and with it mixed precision and torch_compile.
            prepared = trainer.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
            self._wrapper = TrainerModel(model, prepared, trainer.label_names, **self._options)
        return self._wrapper


def _turn_off_hub_kernels(model: nn.Module) -> None:
    for module in model.modules():  # sentence-transformers and peft hold the model that has them further down
        if getattr(type(module), "use_kernels", None) is not None and module.use_kernels:
            warn("Hub kernels are bound to one device's layers, so they are turned off. Pass use_kernels=False.")
            module.use_kernels = False  # type: ignore[assignment]


def _check(trainer: Any, options: dict[str, Any]) -> None:
    library = sys.modules.get("transformers.trainer")
    if library is None or not isinstance(trainer, library.Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, not a {type(trainer).__name__}.")
    require_members(trainer, (*_REPLACED, *_counting_methods()), "transformers", _LOWEST)
    require_members(trainer.args, ("_setup_devices", "_n_gpu"), "transformers")
    require_members(trainer.accelerator, ("device_placement",), "accelerate")
    for name in _OWN_OPTIONS:
        if name in options:
            raise TypeError(f"use_in_trainer sets {name} itself, to give the Trainer one device's loss. Leave it out.")
    model = trainer.model
    if isinstance(model, nn.DataParallel):
        raise TypeError(f"trainer.model is a {type(model).__name__} already. Give the Trainer the bare model.")
    if obstacle := _obstacle(trainer):
        raise ValueError(obstacle)


def _obstacle(trainer: Any) -> str | None:
    """Where the Trainer would not use `nn.DataParallel` either."""
    if trainer.args.world_size > 1 or any(
        getattr(trainer, f"is_{way}_enabled", False) for way in ("deepspeed", "fsdp")
    ):
        return (
            "trainer is set up for several processes, where it gives each one GPU. Start the script with plain python, "
            "without DeepSpeed or FSDP, or leave out use_in_trainer."
        )
    if trainer.is_model_parallel or any(getattr(trainer.model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8)):
        return (
            "trainer.model is quantized or spread over devices, so it cannot be copied to each lane. Load it without "
            "device_map and bitsandbytes, or leave out use_in_trainer."
        )
    return None


def _check_lanes(trainer: Any, options: dict[str, Any]) -> list[torch.device]:
    """Bad options are refused here, before the Trainer is changed."""
    device = trainer.args.device
    ids = wrap_labelled(nn.Identity(), (), options | {"whole_batch": ()}).device_ids
    lanes = [torch.device("cuda", lane) if isinstance(lane, int) else lane for lane in ids] or [device]
    if lanes[0].type != device.type:
        raise ValueError(
            f"device_ids starts with {lanes[0]}, but the Trainer is set up for {device}. "
            f"Pass use_cpu={lanes[0].type == 'cpu'} to TrainingArguments."
        )
    return lanes


def _as_one_device(args: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(*arguments: Any, **keywords: Any) -> Any:
        lanes, args._n_gpu = args._n_gpu, 1
        try:
            return method(*arguments, **keywords)
        finally:
            args._n_gpu = lanes

    return run


def _generating_on_lanes(trainer: Any, step: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """`Seq2SeqTrainer` calls `generate` on the bare model."""
    if not (isinstance(model, TrainerModel) and trainer.args.predict_with_generate):
        return step(model, *args, **kwargs)

    def generate(*inputs: Any, **settings: Any) -> Any:
        can_split = all(settings.get(name) is None for name in _ROW_AWARE)
        return (model.generate_on_lanes if can_split else model.module.generate)(*inputs, **settings)

    with redirected([Redirect(model.module, "generate", generate)]):
        return step(model, *args, **kwargs)


def _save_generators(save: Callable[[str], None], gpus: list[torch.device], folder: str) -> None:
    """The Trainer saves only the current GPU's, so dropout in the other lanes would not resume where it stopped."""
    save(folder)
    torch.save([torch.cuda.get_rng_state(gpu) for gpu in gpus], Path(folder, _GENERATORS))


def _load_generators(load: Callable[[str | None], None], gpus: list[torch.device], folder: str | None) -> None:
    load(folder)
    if folder is not None and (path := Path(folder, _GENERATORS)).is_file():
        for gpu, state in zip(gpus, torch.load(path, weights_only=True), strict=False):  # the count may have changed
            torch.cuda.set_rng_state(state, gpu)


def patched_constructor(
    construct: Callable[..., None], options_of: Callable[[Any], dict[str, Any]], adapt: Callable[..., None]
) -> Callable[..., None]:
    """For a patch: a constructor that calls `adapt` where the Trainer would use `nn.DataParallel`.

    If a trainer has several such constructors, the outermost does it, and the others go on as if there were one GPU.
    """

    @functools.wraps(construct)
    def constructor(trainer: Any, *args: Any, **kwargs: Any) -> None:
        is_outermost = _PENDING not in vars(trainer)
        pending = vars(trainer).setdefault(_PENDING, {})
        try:
            construct(trainer, *args, **kwargs)
            if not pending:
                require_members(trainer.args, ("_n_gpu",), "transformers")
                pending["gpus"] = trainer.args.n_gpu
                trainer.args._n_gpu = min(trainer.args.n_gpu, 1)
        finally:
            if is_outermost and vars(trainer).pop(_PENDING):
                trainer.args._n_gpu = pending["gpus"]
        if is_outermost and _obstacle(trainer) is None:
            options = {name: value for name, value in options_of(trainer.model).items() if name not in _OWN_OPTIONS}
            if trainer.args.n_gpu > 1 or "device_ids" in options:
                adapt(trainer, **options)

    return constructor


def _use_where_possible(trainer: Any, **options: Any) -> None:
    """A Trainer that is left alone builds an `nn.DataParallel`, which under a patch is dpfast's too."""
    try:
        use_in_trainer(trainer, **options)
    except UnknownReleaseError as error:
        warn(f"{error} Until then the Trainer averages the GPUs' losses, as it does for nn.DataParallel.")


def _use_in_trl(trainer: Any, **options: Any) -> None:
    """trl refuses several GPUs because its fused LM head keeps a method that is bound to the original model.

    The copies of `nn.DataParallel` would all call that. So its trainers are built as for one GPU, and it is unbound.
    """
    _free_fused_heads(trainer.model)
    use_in_trainer(trainer, **options)
    if (reference := getattr(trainer, "ref_model", None)) is not None:
        # accelerate has wrapped its forward for mixed precision already, so it keeps to the fused head, which is free.
        options["device_ids"] = trainer.model_wrapped.device_ids
        trainer.ref_model = TrainerModel(reference.to(trainer.args.device), reference, (), **options)


def _free_fused_heads(model: nn.Module) -> None:
    for module in model.modules():
        fused = getattr(vars(module).get("forward"), "__func__", None)
        if fused is None or not fused.__globals__.get("__name__", "").startswith("trl."):
            continue
        plain = getattr(inspect.getclosurevars(fused).nonlocals.get("original_forward"), "__func__", None)
        if plain is None or "fused_lm_head" not in (fused.__kwdefaults__ or ()):
            raise RuntimeError(
                "trl's fused LM head has no fused_lm_head argument, or its original_forward is no method of the model, "
                "so dpfast cannot give it to each lane. Upgrade dpfast, or install an earlier trl."
            )
        module.forward = types.MethodType(_either(fused, plain), module)


def _either(fused: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def forward(model: nn.Module, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        return fused(model, *args, fused_lm_head=True, **kwargs) if fused_lm_head else plain(model, *args, **kwargs)

    return forward


# The trainers that a patch takes over, by their module. One that trl has renamed is left alone, and goes on refusing.
TRAINERS = {
    "transformers.trainer": ("Trainer", _use_where_possible),
    "trl.trainer.sft_trainer": ("SFTTrainer", _use_in_trl),
    "trl.trainer.dpo_trainer": ("DPOTrainer", _use_in_trl),
}
