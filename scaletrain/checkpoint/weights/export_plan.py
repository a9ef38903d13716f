"""What an export writes for a model's own library. It is noted when the model is built, and checkpoints carry it."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from scaletrain.checkpoint.manifest import StoredModel
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.tensorfile import DamagedError

PLAN_FILE = "scaletrain-export.json"  # its name among a stored model's files

# A file in the model's folder, or in a folder directly below it.
RelativePath = Annotated[str, Field(pattern=r"^([^./\\][^/\\]*/)?[^./\\][^/\\]*$")]


class Constant(BaseModel):
    """A tensor that peft saves although it is in no state dict, such as SHiRA's indices."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    dtype: str
    shape: list[int]
    content: bytes


class AdapterPlan(BaseModel):
    """One file of adapter weights."""

    name: str
    path: RelativePath
    config: str  # the text of its adapter_config.json
    tensors: dict[str, str]  # from each saved name to the module's own
    constants: dict[str, Constant] = {}
    computed: list[str] = []  # saved names whose values peft computes...
    inputs: list[str] = []  # ...from these of the module's tensors
    prefix: str = ""  # what the library puts before the module's names
    metadata: dict[str, str] = {}


class Addition(BaseModel):
    """What one adapter does to one tensor of the base model. `a`, `b` and `magnitude` are names in the module."""

    kind: Literal["plain", "transposed", "experts", "transposed experts", "bias", "rows"]
    a: str = ""
    b: str
    scaling: float = 1.0
    magnitude: str = ""  # DoRA's
    rows: list[int] = []  # those that `b` replaces


class Merged(BaseModel):
    """One tensor of the merged model."""

    source: str
    additions: list[Addition] = []


class MergePlan(BaseModel):
    """The base model with its LoRA adapters merged in."""

    tensors: dict[str, Merged] = {}  # by the base model's own names
    texts: dict[RelativePath, str] = {}  # its configs
    weights_name: RelativePath | None = None
    unties: bool = False  # the head and the embedding were one tensor, and now differ
    obstacle: str = ""  # why the adapters can't be merged


class ExportPlan(BaseModel):
    """Everything beside the module's own weights."""

    texts: dict[RelativePath, str] = {}
    adapters: list[AdapterPlan] = []
    merge: MergePlan | None = None
    weights_name: RelativePath | None = None  # where the library looks for the weights, if not in model.safetensors


def read_plan(checkpoint: Checkpoint, model: StoredModel) -> ExportPlan | None:
    """The plan that was stored with `model`, if there is one."""
    if PLAN_FILE not in model.files:
        return None
    try:
        raw = checkpoint.read(model.files[PLAN_FILE]).numpy().tobytes()
        return ExportPlan.model_validate_json(raw)
    except ValidationError as error:
        raise DamagedError(f"{PLAN_FILE} is malformed: {error.errors()[0]['msg']}") from None
