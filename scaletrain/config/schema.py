"""Every config key, with its type, default and meaning. Some sections have files of their own, in sections/.

docs/generate.py makes the manual's tables from them.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, ConfigDict, Field, PrivateAttr, field_serializer, field_validator, model_validator

from scaletrain.config.backends import BACKENDS, BackendName
from scaletrain.config.files.origins import Origins
from scaletrain.config.sections.base import (
    Amount,
    Direction,
    Names,
    Natural,
    PathText,
    Positive,
    Section,
    bare_name,
    choice,
    listed,
    path_text,
    spelled,
)
from scaletrain.config.sections.optimizer import GroupConfig as GroupConfig
from scaletrain.config.sections.optimizer import OptimizerConfig as OptimizerConfig
from scaletrain.config.sections.optimizer import ScheduleConfig as ScheduleConfig
from scaletrain.config.sections.parallel import ParallelConfig
from scaletrain.config.sections.spikes import SpikesConfig

SCHEMA_KEY = "$schema"  # tells an editor where the JSON Schema is, and is no setting

Precision = Literal["fp32", "bf16", "fp16", "auto"]

# The tuning keys that each backend understands.
BACKEND_KEYS = {name: set(kind.keys) for name, kind in BACKENDS.items()}
CompileMode = Literal["default", "max-autotune-no-cudagraphs"]
Tracker = Literal["wandb", "mlflow", "tensorboard", "csv"]


def _is_whole_from_one(number: float) -> bool:
    return number >= 1 and number % 1 == 0


def _compile_mode(value: Any) -> Any:
    without_graphs = {"reduceoverhead": "default", "maxautotune": "max-autotune-no-cudagraphs"}
    if isinstance(value, str) and bare_name(value) in without_graphs:
        alternative = without_graphs[bare_name(value)]
        raise ValueError(
            f"the mode {value!r} uses CUDA graphs. Each replay of one overwrites its last outputs, which gradient "
            f"accumulation and sharding still need. Use {alternative!r}, the same without them."
        )
    return choice(value, get_args(CompileMode))


def spell_out_compile(values: dict[str, Any]) -> dict[str, Any]:
    """Turn `"compile": "<mode>"`, or an object of options there, into `compile` and `compile_options`."""
    given = values.get("compile")
    options = values.get("compile_options", {})
    if isinstance(options, CompileConfig):
        options = options.model_dump(exclude_unset=True)
    if not isinstance(given, str | dict) or not isinstance(options, dict):
        return values
    if isinstance(given, str):
        try:
            given = {"mode": _compile_mode(given)}
        except ValueError as error:
            raise ValueError(f"compile: should be true, false or a mode, and {error}") from None
    for key in given.keys() & options.keys():
        if given[key] != options[key]:
            raise ValueError(f"compile and compile_options.{key} disagree: {given[key]!r} and {options[key]!r}.")
    return values | {"compile": True, "compile_options": options | given}


def is_due(count: int, every: int | None) -> bool:
    """Whether a key such as `every_steps` calls for action at `count`. None means never."""
    return every is not None and count % every == 0


class BackendConfig(Section):
    """The `backend` section: how the training is spread over the ranks, and that backend's tuning keys."""

    shorthand = "name"

    name: Annotated[BackendName | Literal["auto"], spelled(*get_args(BackendName), "auto")] = "ddp"
    """One of the [ten backends](backends.md), or `auto` for [the planner's](planning.md#plan) choice."""
    deepspeed_config: Annotated[str | dict[str, Any], BeforeValidator(path_text)] | None = None
    """A [DeepSpeed config file](existing-configs.md), or its content, in place of `name`."""
    bucket_mb: Amount | None = None
    """DDP and ZeRO: the size of a gradient bucket. Default: torch's on DDP, and by the model on ZeRO."""
    half_weights: bool | None = None
    """FSDP and ZeRO: compute from [16-bit copies](backends.md#precision) of the weights. Default: by size."""
    reshard_after_forward: bool = True
    """FSDP: `false` keeps blocks gathered until their backward, for less traffic and more memory."""
    group_size: Positive | None = None
    """`hsdp`: ranks that share one copy. Default: a node, or half of a single node's even number from 4 up."""
    cpu_adam: bool = True
    """ZeRO offload: `false` uses torch's Adam, and compiles nothing."""
    offload_parameters: bool = True
    """`zero3-offload`: `false` offloads the optimizer alone."""

    @model_validator(mode="after")
    def _check(self) -> BackendConfig:
        self._only({"name", "deepspeed_config", *BACKEND_KEYS.get(self.name, ())}, f"the backend {self.name}")
        return self


class WeightsConfig(Section):
    """Where a model's starting weights come from. The keys are the arguments of `st.load_weights`."""

    shorthand = "path"

    path: PathText
    """A file of weights, an export, a checkpoint or a run."""
    model: str | None = None
    """Which model to take, where the source holds several."""
    prefix: str = ""
    """Take only this submodule of the source, such as `encoder`."""
    strict: bool = True
    """`false` leaves out, and reports, names that are on one side only or differ in shape."""
    ema: bool = False
    """Take the moving average of the weights."""
    base: PathText | None = None
    """Where the base model of a LoRA run lies now, if it has moved."""


class ResumeMappingConfig(Section):
    """The `resume_mapping` section: what another trainer's checkpoint leaves open."""

    step: Natural | None = None
    """The global batches that it has trained on. Default: as it records."""
    models: dict[str, str] = {}
    """By model name, the prefix of its weights there: `{"g": "generator"}`. Default: the one place where it fits."""
    optimizers: dict[str, Annotated[list[str | list[str]], Field(min_length=1)]] = {}
    """By the number of an optimizer there, [the order of its parameters](importing.md#spelling-it-out):
    `{"0": ["head.*", "*"]}`. Default: the one order that fits."""
    optimizer_state: bool = True
    """`false` takes only the weights and the step."""

    @field_validator("optimizers", mode="before")
    @classmethod
    def _numbers_as_text(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {str(number): listed(order) for number, order in value.items()}
        return value


class BestConfig(Section):
    """`checkpoint.best`: the metric that decides which checkpoint is the best."""

    shorthand = "metric"

    metric: str = "val/loss"
    """A name that the evaluation records, or one of the training, such as `net/loss_epoch`."""
    mode: Direction = "min"
    """Whether it should fall (`min`) or rise (`max`)."""


class EarlyStoppingConfig(BestConfig):
    """The `early_stopping` section: end the run when a metric has stopped improving."""

    patience: Positive = 5
    """Stop after this many checks in a row without improvement."""
    min_delta: Annotated[float, Field(ge=0)] = 0.0
    """A smaller change is no improvement."""


class CheckpointConfig(Section):
    """The `checkpoint` section: when to save, and which checkpoints to keep."""

    every_steps: Positive | None = None
    """The last step is always saved."""
    every_minutes: Amount | None = 30.0
    """Save when this long has passed since the last save; `null` turns it off."""
    every_epochs: Positive | None = None
    """Save at the end of these epochs."""
    keep: Positive | None = 3
    """How many of the newest to keep; `null` keeps all."""
    milestones: Annotated[list[Positive], BeforeValidator(listed)] = []
    """Steps that are saved and never pruned."""
    milestone_every_steps: Positive | None = None
    """The same, at regular steps."""
    best: BestConfig | None = None
    """Keep [the best one](evaluation.md#early-stopping-and-the-best-checkpoint): a metric, or `metric` and `mode`.
    Default: that of `early_stopping`."""
    background: bool = True
    """`false` writes while training waits, and needs no host copy of the state."""
    mirror: PathText | None = None
    """A folder or fsspec URL for a [second copy](checkpoints.md#mirror)."""
    include_base: bool | None = None
    """`true` also stores the [base model under LoRA](lora.md#checkpoints), so that a checkpoint needs no other file.
    Default: only if the base lies in a temporary folder."""

    def is_milestone(self, step: int) -> bool:
        return step in self.milestones or is_due(step, self.milestone_every_steps)


class EvalConfig(Section):
    """The `eval` section: when to evaluate, and on how many examples."""

    every_steps: Positive | None = None
    """The last step is always evaluated. Watched metrics of the training are checked on this schedule too."""
    every_epochs: Positive | None = None
    """Evaluate at the end of these epochs."""
    at_start: bool = False
    """Evaluate before the first step, as step 0."""
    batch_size: Positive | None = None
    """Examples in one forward, on each rank. Default: `micro_batch_size`."""
    max_examples: Positive | None = None
    """Use only the first so many of each set. An endless stream needs this."""
    whole_weights: bool | None = None
    """Gather sharded models for a task's own `evaluate`, so that [ranks may differ](evaluation.md#generation).
    Default: if they fit."""


class EmaConfig(Section):
    """The `ema` section: an exponential moving average of the trained weights."""

    shorthand = "decay"

    decay: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """The weight of the old average at each step."""
    warmup: bool = False
    """Use a decay of at most (1 + step) / (10 + step), so that the first weights fade quickly."""
    optimizers: Names | None = None
    """Whose parameters are averaged, such as `["g"]`. Default: all."""
    evaluate: bool = True
    """Evaluate the averaged weights instead of the trained ones."""


class MlflowConfig(Section):
    """`log.mlflow`: where in MLflow the run is kept, and what it is called there."""

    tracking_uri: PathText | None = None
    """A server, or a database such as `sqlite:///mlflow.db`. Default: `MLFLOW_TRACKING_URI`, or else MLflow's own."""
    experiment: str | None = None
    """Its name. It is made if there is none. Default: `MLFLOW_EXPERIMENT_NAME` or `_ID`, or else `scaletrain`."""
    run_name: str | None = None
    """Default: the name of the run's folder."""
    tags: dict[str, Any] = {}
    """The run's tags, such as `{"team": "vision"}`."""


class LogConfig(Section):
    """The `log` section: how often the metrics log gets a row, and which experiment trackers get it too."""

    every_steps: Positive = 10
    """How often a row goes to `metrics.jsonl`. The last step always does."""
    every_epochs: Positive | None = None
    """Also write a row at the end of these epochs, with their whole mean loss."""
    first_steps: Natural = 0
    """Log this many steps one by one at first."""
    trackers: Annotated[list[Annotated[Tracker, spelled(*get_args(Tracker))]], BeforeValidator(listed)] = []
    """Any of `wandb`, `mlflow`, `tensorboard` and `csv`; see [Tracking](tracking.md#trackers)."""
    wandb: dict[str, Any] = {}
    """Arguments of `wandb.init`, such as `project`, `entity`, `name` and `tags`."""
    mlflow: MlflowConfig = MlflowConfig()


class LoaderConfig(Section):
    """The `loader` section: the data loader's worker processes, prefetching and tolerance of bad examples."""

    workers: Natural | None = None
    """Processes for each rank. Default: up to 4, from the cores that the rank has free, and none for small batches
    from a list or tensor without a `collate`. A stream uses one."""
    prefetch_steps: Positive = 2
    """Batches that are loaded ahead."""
    skip_limit: Natural = 0
    """Leave out up to this many [examples that fail to load](data.md#examples-that-fail) in each set, and log each."""


class LossScaleConfig(Section):
    """The `loss_scale` section: loss scaling, which keeps small gradients from underflowing in fp16."""

    initial: Amount = 2.0**16
    """The scale to start from, under fp16."""
    dynamic: bool = True
    """`false` keeps it there."""
    window: Positive = 2000
    """This many good updates double it."""
    hysteresis: Positive = 1
    """From this many overflows on, each halves it."""
    minimum: Amount = 1.0
    """At this scale, an overflow counts towards `nonfinite_limit`."""


class CompileConfig(Section):
    """The `compile_options` section: what `torch.compile` is applied to, and how."""

    loss: bool | None = None
    """Compile [the head and the loss](performance.md#compiling) too. Default: if the task has one optimizer."""
    mode: Annotated[CompileMode, BeforeValidator(_compile_mode)] = "default"
    """Or `max-autotune-no-cudagraphs`. `reduce-overhead` and `max-autotune` are refused: their CUDA graphs would
    overwrite outputs that accumulation still needs."""
    fullgraph: bool = False
    """Make a graph break in a block an error. ZeRO-3's hooks break every block."""
    dynamic: bool | None = None
    """As in `torch.compile`. Default: sizes become dynamic once they change."""


class CallbackConfig(Section):
    """A callback that the config names. Keys beside `type` go to its constructor."""

    model_config = ConfigDict(extra="allow")
    shorthand = "type"

    type: str
    """`file.py:Class` or `package.module:Class`."""


class WatchdogConfig(Section):
    """The `watchdog` section: how long a rank may make no progress before it counts as hanging."""

    seconds: Amount | None = 600.0
    """A rank that makes no progress for this long is [hanging](clusters.md#failures). The first step and an evaluation
    get three times that. `null` turns it off, as a debugger needs."""
    startup_seconds: Amount = 3600.0
    """The limit for start-up, and for compiling at any time."""
    save_seconds: Amount | None = None
    """The limit for a save. Default: three times `seconds`."""


class Config(Section):
    """A whole run's settings. docs/config.md describes each key."""

    task: str | None = None
    """`file.py:Class` or `package.module:Class`. Not needed if `st.train` is given a task."""
    task_args: dict[str, Any] = {}
    """Arguments of the task's constructor. Those annotated `int`, `float`, `bool` or `str` are checked."""
    output_dir: PathText
    """The run's folder. If it holds a checkpoint, the run resumes."""
    steps: Positive | None = None
    """The budget, and the length of the schedule. Set this or `epochs`; a later layer's one replaces the other."""
    epochs: Positive | None = None
    """The budget in passes over the data."""
    stop_at_step: Positive | None = None
    """Ends early with a checkpoint, and leaves the schedule alone."""
    max_minutes: Amount | None = None
    """The same, by the clock, for each start. It leaves room for the last step and the save."""
    batch_size: Positive
    """Examples in a step, over all ranks."""
    micro_batch_size: Positive | Literal["auto"] | None = None
    """Examples in one forward. Accumulation follows from it, and nothing has to divide evenly. Default: the batch
    divided by the ranks. `auto` [finds the largest](planning.md#find-batch-size)."""
    micro_batch_tokens: Positive | None = None
    """With `Data(length=...)`: the most that a micro-batch's examples times its longest may come to.
    `micro_batch_size` then defaults to the whole batch."""
    validation_split: Amount | None = None
    """Hold out this share of `train`, or from 1 up this many examples, as `val`. The seed picks them."""
    backend: BackendConfig = BackendConfig()
    """A name, or [an object](#backend)."""
    parallel: ParallelConfig = ParallelConfig()
    """[Context and tensor parallelism](#parallel), for sequences and layers that one device can't take."""
    precision: Annotated[Precision, spelled(*get_args(Precision))] = "fp32"
    """`fp32`, `bf16`, `fp16`, or `auto`: bf16 where the device has it natively, else fp16 on a GPU, else fp32."""
    activation_checkpointing: bool | Positive = False
    """Recompute each block in the backward, or with a number k, every k-th. Turns transformers' `use_cache` off."""
    activation_offload: bool = False
    """Keep what the blocks save for the backward [in host memory](performance.md#activation-offload). Of a block that
    is recomputed, that is its inputs."""
    compile: bool = False
    """[Compile](performance.md#compiling) each block, the head and the loss, or a whole model without blocks.
    A mode, or an object of [options](#compile_options), turns it on with those."""
    compile_options: CompileConfig = CompileConfig()
    gather_once: bool = False
    """Keep sharded weights [gathered for a whole update](performance.md#trading-speed-for-memory), rather than gather
    them for each micro-batch."""
    tf32: bool | None = None
    """Let a GPU round the inputs of fp32 matrix products and convolutions to TF32. Default: as the process has it;
    torch starts with convolutions only."""
    cudnn_benchmark: bool | None = None
    """Let cuDNN time its kernels for each new shape, which pays where shapes repeat. Default: as the process has it."""
    deterministic: bool | None = None
    """Use only deterministic kernels, so that a GPU repeats a run bit for bit. An operation that has none is an error.
    Default: as the process has it."""
    channels_last: bool = False
    """Give 4-D float inputs that memory format, and weights too where they are whole."""
    blocks: Names | None = None
    """The class names of the blocks, where the task names none."""
    seed: Annotated[Natural, Field(lt=2**63)] = 0
    """Initial weights, data order and all noise."""
    nonfinite_limit: Positive = 10
    """This many non-finite gradients in a row stop the run; `1` stops at the first."""
    spikes: SpikesConfig = SpikesConfig()
    """`true` skips [loss spikes](spikes.md), and rolls back if the loss stays high. Or [an object](#spikes)."""
    optimizer: OptimizerConfig = OptimizerConfig()
    """[Settings](#optimizer) for every optimizer."""
    optimizers: dict[str, OptimizerConfig] = {}
    """Overrides by optimizer name: `{"d": {"lr": 4e-4}}`."""
    clip_norm: Amount | None = None
    """One limit on the gradient norm of [all the optimizers that an update steps](#clipping)."""
    sync_batchnorm: bool = False
    """[BatchNorm](changing-models.md#batchnorm) sees the micro-batches that all ranks run together."""
    ema: EmaConfig | None = None
    """A moving average of the weights: a decay, or [an object](#ema)."""
    early_stopping: EarlyStoppingConfig | None = None
    """A metric, or [an object](#early_stopping)."""
    callbacks: Annotated[list[CallbackConfig], BeforeValidator(listed)] = []
    """[Callbacks](callbacks.md), each as `file.py:Class` or `package.module:Class`, or as an object with that as its
    `type` and the constructor's arguments beside it."""
    weights: dict[str, WeightsConfig] = {}
    """[Starting weights](weights.md#starting-from-weights) by model name: a path, or `path`, `model`, `prefix`,
    `strict` and `ema`."""
    resume_from: PathText | None = None
    """A checkpoint or run to [resume from](checkpoints.md#resuming), ours or [another trainer's](importing.md)."""
    resume_mapping: ResumeMappingConfig = ResumeMappingConfig()
    profile: Annotated[list[Positive], BeforeValidator(listed)] = []
    """Steps to [profile](performance.md#profiling), such as `[20, 21]`."""
    peak_tflops: Amount | None = None
    """One device's peak, for `speed/mfu`. Default: known for common data-centre GPUs under bf16 and fp16."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()
    loader: LoaderConfig = LoaderConfig()
    loss_scale: LossScaleConfig = LossScaleConfig()
    watchdog: WatchdogConfig = WatchdogConfig()

    _adopted: list[str] | None = PrivateAttr(default=None)  # what other tools' settings added; None until it is loaded
    _adopted_keys: frozenset[str] = PrivateAttr(default=frozenset())  # those whose values other tools' settings gave
    _as_typed: dict[str, str] = PrivateAttr(default={})  # the text of task_args that `--set` took for numbers
    _origins: Origins = PrivateAttr(default_factory=Origins)  # the file and line of each key

    @field_validator("micro_batch_size", mode="before")
    @classmethod
    def _size_or_auto(cls, value: Any) -> Any:
        if value is None:
            return None
        if str(value).lower() == "auto":
            return "auto"
        if type(value) not in (int, float) or not _is_whole_from_one(value):
            raise ValueError(f'should be a whole number from 1 up, or "auto", not {value!r}.')
        return value

    @field_validator("activation_checkpointing", mode="before")
    @classmethod
    def _switch_or_stride(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return value
        if not isinstance(value, int | float) or not _is_whole_from_one(value):
            raise ValueError(f"should be true, false or a whole number from 1 up, not {value!r}.")
        return value

    @model_validator(mode="before")
    @classmethod
    def _without_schema_key(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item for key, item in value.items() if key != SCHEMA_KEY}
        return value

    @model_validator(mode="before")
    @classmethod
    def _spell_out_compile(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return spell_out_compile(value)
        return value

    @model_validator(mode="before")
    @classmethod
    def _inherit_schedules(cls, value: Any) -> Any:
        """Complete a partial `optimizers.<name>.schedule` from `optimizer.schedule`, so that it is checked whole."""
        if not isinstance(value, dict):
            return value
        if not isinstance(value.get("optimizer"), dict) or not isinstance(value.get("optimizers"), dict):
            return value
        shared = value["optimizer"].get("schedule", {})
        if not isinstance(shared, dict):
            shared = {"type": shared}

        optimizers = dict(value["optimizers"])
        for name, override in value["optimizers"].items():
            if not isinstance(override, dict):
                continue
            schedule = override.get("schedule")
            if isinstance(schedule, dict) and "type" not in schedule:
                optimizers[name] = override | {"schedule": shared | schedule}
        return value | {"optimizers": optimizers}

    @model_validator(mode="after")
    def _check(self) -> Config:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("set exactly one of 'steps' and 'epochs'.")
        split = self.validation_split
        if split is not None and split > 1 and split % 1 != 0:
            raise ValueError(f"validation_split should be a share below 1 or a whole number, not {split}.")
        if self.deterministic and self.cudnn_benchmark:
            raise ValueError("cudnn_benchmark picks kernels by their timing, so it can't be deterministic. Remove one.")
        evaluates_regularly = self.eval.every_steps or self.eval.every_epochs
        for key, metric in watched_metrics(self).items():
            if key != "checkpoint.best" and metric.startswith("val/") and not evaluates_regularly:
                raise ValueError(
                    f"{key} needs regular evaluations of {metric}. Set eval.every_steps or eval.every_epochs, "
                    "or watch the training loss, '<optimizer>/loss_epoch'."
                )
        return self

    @field_serializer("optimizers")
    def _overrides_only(self, optimizers: dict[str, OptimizerConfig]) -> dict[str, Any]:
        # Defaults written out here would override `optimizer` when the file is read back.
        return {name: override.model_dump(mode="json", exclude_unset=True) for name, override in optimizers.items()}


def watched_metrics(config: Config) -> dict[str, str]:
    """The metrics that steer the run, by the key that names each."""
    watchers: dict[str, BestConfig | ScheduleConfig | None] = {
        "early_stopping": config.early_stopping,
        "checkpoint.best": config.checkpoint.best,
    }
    optimizers = {"optimizer": config.optimizer}
    for name, override in config.optimizers.items():
        optimizers[f"optimizers.{name}"] = override
    for key, optimizer in optimizers.items():
        if optimizer.schedule.type in ("plateau", "ReduceLROnPlateau"):
            watchers[f"{key}.schedule"] = optimizer.schedule
    return {key: watcher.metric for key, watcher in watchers.items() if watcher}
