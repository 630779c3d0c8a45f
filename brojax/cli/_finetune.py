"""`brojax finetune`."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

import brojax
from brojax.cli._devices import joined_hosts, parse_mesh
from brojax.cli._runtime import Model, note, runtime

_PASSES, _STEPS_WITHOUT_A_LENGTH = 3, 200
_LEARNING_RATES = {"adamw": 2e-5, "adam": 2e-5, "sgd": 1e-3}
_DATA_HELP = "A text, JSON or JSON Lines file. For SAM, a folder with images/ and masks/."


def finetune(
    context: Context,
    model: Model,
    data: Annotated[Path, Argument(metavar="DATA", help=_DATA_HELP)],
    out: Annotated[Path, Option(metavar="DIR", help="For the new model and the run's state.")],
    steps: Annotated[int | None, Option(min=1, help="By default three passes; SAM: 200.")] = None,
    seq_len: Annotated[
        int | None, Option(min=2, help="Tokens in a row. By default 512 on a CPU, else 2048.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Rows over all devices. By default one for each.")
    ] = None,
    accumulate: Annotated[int, Option(min=1, help="Batches in one step.")] = 1,
    optimizer: Literal["adamw", "adam", "sgd"] = "adamw",
    lr: Annotated[
        float | None,
        Option(min=0, help="The peak rate. By default 2e-5 (sgd: 1e-3), times 10 with LoRA."),
    ] = None,
    warmup: Annotated[
        int | None, Option(min=0, help="Steps before the cosine decay. By default a tenth.")
    ] = None,
    clip_norm: Annotated[float, Option(min=0, help="The longest gradient. 0 is no limit.")] = 1.0,
    lora_rank: Annotated[int | None, Option(min=1, help="Train adapters of this rank.")] = None,
    int8: Annotated[
        bool, Option("--int8", help="With LoRA, hold the frozen layers as int8.")
    ] = False,
    freeze_vision: Annotated[
        bool, Option("--freeze-vision", help="Leave the image encoder as it is.")
    ] = False,
    max_pixels: Annotated[
        int | None, Option(min=1, help="Shrink each image of a conversation to this area.")
    ] = None,
    remat: Annotated[
        bool | None, Option(help="Recompute blocks to save memory. By default, unless on a CPU.")
    ] = None,
    chat: Annotated[bool, Option(help="Put prompts and completions in the chat template.")] = True,
    eval_fraction: Annotated[float, Option(min=0, max=0.9, help="The share held out.")] = 0.05,
    save_every: Annotated[int, Option(min=1, help="Steps between saves and evaluations.")] = 500,
    resume: Annotated[bool, Option("--resume", help="Carry on with the run in DIR.")] = False,
    mesh: Annotated[str | None, Option(help="Such as fsdp=8, or data=2,fsdp=4.")] = None,
    distributed: Annotated[
        bool, Option("--distributed", help="Join the other hosts of a Slurm, MPI or TPU job.")
    ] = False,
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Or join at this address of host 0.")
    ] = None,
    num_hosts: Annotated[int | None, Option(min=1, help="With --coordinator: how many.")] = None,
    host_id: Annotated[int | None, Option(min=0, help="With --coordinator: which, from 0.")] = None,
    seed: Annotated[
        int, Option(min=0, max=2**32 - 1, help="Seeds the data's order and the adapters.")
    ] = 0,
) -> None:
    """Fine-tune a model on a file or a folder of data.

    DIR ends up a folder that brojax and transformers load.
    """
    import jax
    from flax import nnx

    from brojax.checkpoint._folder import locate
    from brojax.data._mask_files import match_files

    context.with_resource(joined_hosts(distributed, coordinator, num_hosts, host_id))
    data, out, devices = data.expanduser(), out.expanduser(), parse_mesh(mesh)
    _check_paths(data, out, resume)
    if int8 and not lora_rank:
        raise ValueError("--int8 needs --lora-rank, since int8 weights do not train")
    on_cpu = jax.default_backend() == "cpu"
    batch_size = batch_size or (devices.size if devices else 1)
    if devices and batch_size % devices.size:
        raise ValueError(
            f"--batch-size is {batch_size}; it needs to be a multiple of {devices.size}"
        )

    # Faults in a text file, or in the names of SAM's files, show before the weights are fetched.
    folder = locate(model)
    outline = nnx.eval_shape(lambda: brojax.from_config(folder, rngs=nnx.Rngs(0)))
    is_sam = hasattr(outline, "mask_decoder")
    if freeze_vision and not (is_sam or hasattr(outline, "visual")):
        raise ValueError(f"--freeze-vision needs an image encoder, and {model} has none")
    if is_sam and (seq_len or max_pixels or not chat):
        raise ValueError("--seq-len, --max-pixels and --no-chat do not apply to SAM")
    batching: dict[str, Any] = {
        "batch_size": batch_size,
        "seed": seed,
        "eval_fraction": eval_fraction,
    }
    job: dict[str, Any] = {}
    if is_sam:
        match_files(data)
    else:
        seq_len = seq_len or min(512 if on_cpu else 2048, outline.config.rotary.context_length)
        processor = brojax.load_processor(model, max_pixels=max_pixels)
        dataset = brojax.load_dataset(
            data, processor, outline, seq_len=seq_len, chat=chat, **batching
        )
        note(dataset.summary)
        job = {"data": dataset, "eval_data": dataset.held_out}
        if freeze_vision:
            job["trainable"] = nnx.Not(nnx.PathContains("visual"))

    steps = steps or _default_steps(job.get("data"), accumulate)
    lr = _LEARNING_RATES[optimizer] * (10 if lora_rank else 1) if lr is None else lr
    job["optimizer"] = _build_optimizer(optimizer, lr, steps, warmup)

    with runtime() as dtype:
        # Under LoRA the weights only take part in computing, so they need no more bits than that.
        param_dtype = dtype if lora_rank else "float32"
        loaded = brojax.load(model, dtype=dtype, param_dtype=param_dtype, mesh=devices)
        if lora_rank:
            targets = ("mask_decoder" if is_sam else "model") if freeze_vision else None
            if int8:
                brojax.quantize(loaded, targets=targets)
            brojax.add_lora(loaded, rank=lora_rank, rngs=nnx.Rngs(seed), targets=targets)
        if is_sam:
            job |= brojax.sam_job(loaded, data, freeze_vision=freeze_vision, **batching)
        brojax.train(
            loaded,
            **job,
            steps=steps,
            out=out,
            mesh=devices,
            accumulate=accumulate,
            clip_norm=clip_norm or None,
            remat=(is_sam or not on_cpu) if remat is None else remat,
            eval_every=save_every if job.get("eval_data") is not None else None,
            save_every=save_every,
            resume=resume,
        )
        if lora_rank:
            brojax.save_lora(loaded, out / "adapter", base_model=model)
            if int8 or not on_cpu:  # Merge into the weights as they were before any rounding.
                del loaded
                loaded = brojax.load(model, dtype="float32" if on_cpu else None, mesh=devices)
                brojax.load_lora(loaded, out / "adapter")
            brojax.merge_lora(loaded)
        brojax.save(loaded, out)
    print(f"The model is in {out}" + (f", and its adapter in {out}/adapter" if lora_rank else ""))


def _check_paths(data: Path, out: Path, resume: bool) -> None:
    from brojax.training._run_folder import latest_step

    if not data.exists():
        raise FileNotFoundError(f"there is no file or folder {data}")
    if out.exists() and not out.is_dir():
        raise NotADirectoryError(f"--out needs a folder, and {out} is a file")
    if not latest_step(out, resume=resume) and (out / "config.json").exists():
        raise FileExistsError(f"{out} holds a model, which would be lost; choose another --out")


def _default_steps(data: Any, accumulate: int) -> int:
    if not hasattr(data, "__len__"):
        return _STEPS_WITHOUT_A_LENGTH
    return math.ceil(_PASSES * len(data) / accumulate)


def _build_optimizer(name: str, peak: float, steps: int, warmup: int | None) -> Any:
    """The rate rises to `peak`, then falls to a tenth of it. No step has the rate 0."""
    import optax

    warmup = steps // 10 if warmup is None else warmup
    if warmup >= steps:
        raise ValueError(f"--warmup is {warmup}; it needs to be below the {steps} steps")
    schedule = optax.warmup_cosine_decay_schedule(
        peak / (warmup + 1), peak, warmup, steps, peak / 10
    )

    def build(learning_rate: Any) -> Any:
        if name != "adamw":
            return getattr(brojax.optim, name)(learning_rate)
        return brojax.optim.adamw(learning_rate, weight_decay=0.01, mask=_matrices)

    return optax.inject_hyperparams(build)(schedule)


def _matrices(weights: dict[str, Any]) -> dict[str, bool]:
    """Biases and the scales of norms do not decay."""
    return {name: weight.ndim > 1 for name, weight in weights.items()}
