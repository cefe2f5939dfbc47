"""`openvino`: OpenVINO on any of its devices, with its own defaults unless told."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ulpine.backends.adapters.base import Adapter, Built, Operator, script_of
from ulpine.backends.protocol import Identity, Remedy
from ulpine.backends.spec import Spec
from ulpine.errors import UsageError

if TYPE_CHECKING:
    from ulpine.graph.model import Graph
    from ulpine.graph.save import WeightStore

_PRECISIONS = ("f32", "bf16", "f16")
_PRECISION = "INFERENCE_PRECISION_HINT"
_PROBE_OPERANDS = 9  # as many as any standard operator requires, so that no converter reads past them
# OpenVINO follows a sequence through a graph, but refuses a model that has one among its outputs.
_MAKERS_OF_CONTAINERS = frozenset(
    {
        "SequenceConstruct",
        "SequenceEmpty",
        "SequenceErase",
        "SequenceInsert",
        "SequenceMap",
        "SplitToSequence",
        "Optional",
    }
)


def import_openvino() -> Any:
    import sys

    # The converter, which the package imports if it can, starts telemetry. Running a model does not need it.
    keep_out = "openvino" not in sys.modules
    if keep_out:
        sys.modules["openvino.tools"] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        if keep_out:
            del sys.modules["openvino.tools"]
    return openvino


def input_names(model: Any, path: str, fed: list[str], unread: list[str]) -> list[str]:
    """The file's name for each input of the model that OpenVINO read from it. `fed` has those names, in any order.

    An input may take the name of a tensor that is merged with it, but it keeps its place among the others.
    """
    names = [next((name for name in port.names if name in fed), "") for port in model.inputs]
    if all(names):
        return names
    places = import_openvino().frontend.FrontEndManager().load_by_framework("onnx").load(path).get_inputs()
    lost = [name for name in dict.fromkeys(place.get_names()[0] for place in places) if name not in names]
    for dropped in ([], unread):  # older releases drop an input that nothing reads
        renamed = [name for name in lost if name in fed and name not in dropped]
        if len(renamed) == names.count(""):
            return [name or renamed.pop(0) for name in names]
    raise RuntimeError(f"OpenVINO renamed some of the inputs {lost} and dropped others, so they cannot be fed")


def compile_file(
    core: Any, path: str, device: str, properties: dict[str, str], fed: list[str], unread: list[str]
) -> tuple[Any, list[str], list[str]]:
    """An inference request, and the file's names for its inputs and for its outputs."""
    model = core.read_model(path)
    inputs = input_names(model, path, fed, unread)
    # Tensors lose their names when OpenVINO merges them, but the nodes that deliver the outputs keep theirs.
    outputs = [port.node.friendly_name.rpartition("/sink_port_")[0] or port.any_name for port in model.outputs]
    return core.compile_model(model, device, properties).create_infer_request(), inputs, outputs


class OpenVino(Adapter):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._device = spec.device.upper() or "CPU"
        self._properties = {key.upper(): value for key, value in spec.others("precision").items()}
        if precision := spec.choice("precision", _PRECISIONS):
            self._properties[_PRECISION] = precision
        self.fragile = self._device != "CPU"

    def packages(self) -> tuple[str, ...]:
        return ("openvino",)

    def gpus(self) -> list[str]:
        return [device.lower() for device in import_openvino().Core().available_devices if device.startswith("GPU")]

    def lacking(self, operators: Sequence[Operator]) -> list[Operator] | None:
        core = import_openvino().Core()
        if not _has_no_rule(core, Operator("ulpine", "MadeUp", 1, is_function=False)):
            return None  # releases before 2026 do not say so in these words
        return [operator for operator in operators if _has_no_rule(core, operator)]

    def stage(self, graph: Graph, store: WeightStore) -> tuple[str, list[str], list[str]]:
        containers = {name for node in graph.nodes if node.op in _MAKERS_OF_CONTAINERS for name in node.writes}
        tensors = tuple(port for port in graph.outputs if port.name not in containers)
        if 0 < len(tensors) < len(graph.outputs):
            graph = replace(graph, outputs=tensors, source=None)
        fed, used = [port.name for port in graph.inputs], {*graph.consumers, *(port.name for port in graph.outputs)}
        return super().stage(graph, store), fed, [name for name in fed if name not in used]

    def start(self) -> Identity:
        ov = import_openvino()
        self._core = ov.Core()
        try:
            name = self._core.get_property(self._device, "FULL_DEVICE_NAME")
        except RuntimeError:
            devices = ", ".join(self._core.available_devices).lower()
            raise UsageError(f"openvino has no device {self.spec.device!r} here; choose from {devices}.") from None
        version = ov.get_version().partition("-")[0]
        return Identity("openvino", version, f"{self._device} ({name.strip()})", settings=self._settings_in_force(ov))

    def _settings_in_force(self, ov: Any) -> tuple[str, ...]:
        """A precision is only a hint, which a device may ignore. A compiled model tells what became of it."""
        operators = ov.op if hasattr(ov, "op") else ov.runtime.op  # where releases before 2025 keep them
        x = operators.Parameter(ov.Type.f32, ov.Shape([1]))
        try:
            probe = self._core.compile_model(ov.Model([x + x], [x]), self._device, self._properties)
        except RuntimeError as error:
            if not self._properties:
                raise
            reason = str(error).strip().splitlines()[-1].rstrip(".")
            raise UsageError(f"openvino refuses the options of {self.spec} ({reason}); correct or drop them.") from None
        settings = [f"{key}={value}" for key, value in self._properties.items() if key != _PRECISION]
        if _PRECISION in probe.get_property("SUPPORTED_PROPERTIES"):
            precision = probe.get_property(_PRECISION).get_type_name()
            asked = self._properties.get(_PRECISION, precision)
            ignored = "" if asked == precision else f" ({asked} was asked for, but this device lacks it)"
            settings.insert(0, f"inference precision {precision}{ignored}")
        return tuple(settings)

    def build(self, model: tuple[str, list[str], list[str]]) -> Built:
        from ulpine.backends.adapters.ov_values import runner

        path, fed, unread = model
        request, inputs, outputs = compile_file(self._core, path, self._device, self._properties, fed, unread)
        return Built(runner(request, inputs, outputs), reuses_memory=True)

    def remedies(self) -> list[Remedy]:
        remedies = []
        exact = self.spec.having("precision", "f32")
        if self._properties.get(_PRECISION) != "f32":
            remedies.append(Remedy("ask for float32 precision", str(exact)))
        if self._device != "CPU":
            remedies.append(Remedy("run on the CPU", str(replace(exact, device="cpu", options={"precision": "f32"}))))
        elif self._properties.get("DYNAMIC_QUANTIZATION_GROUP_SIZE") != "0":
            unquantised = exact.having("DYNAMIC_QUANTIZATION_GROUP_SIZE", "0")
            remedies.append(Remedy("turn dynamic quantisation off", str(unquantised)))
        return remedies

    def script(self) -> str:
        settings = f"{self._device!r}, {self._properties!r}"
        return script_of(
            [import_openvino, input_names, compile_file],
            [
                f"request, inputs, outputs = compile_file(core, str(model_path), {settings}, list(feed), [])",
                "request.infer([feed[name] for name in inputs])",
                "return {name: request.get_output_tensor(index).data.copy() for index, name in enumerate(outputs)}",
            ],
            ["core = import_openvino().Core()"],
        )


def _has_no_rule(core: Any, operator: Operator) -> bool:
    """OpenVINO keeps no list. Shown a bare node, it either finds fault with it or says that it has no rule."""
    from onnx import helper

    node = helper.make_node(operator.op, ["x"] * _PROBE_OPERANDS, ["y"], domain=operator.domain)
    ports = [helper.make_tensor_value_info("x", 1, None)], [helper.make_empty_tensor_value_info("y")]
    opsets = [helper.make_opsetid(operator.domain, operator.opset)]
    model = helper.make_model(helper.make_graph([node], "probe", *ports), opset_imports=opsets, ir_version=10)
    try:
        core.read_model(model.SerializeToString())
    except Exception as error:
        return "No conversion rule" in str(error)
    return False
