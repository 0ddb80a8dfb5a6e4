"""A stand-in for native TensorRT's builder. It shows what we ask for, and nothing of what TensorRT would make of it."""

import uuid
from functools import partial

from .bindings import Checked
from .tensorrt_runtime import INPUT, Blueprint, module_like, remember

CACHE_HEADER = b"timings:"


def module(trt, driver):
    classes = {"Builder": partial(Builder, trt, driver), "OnnxParser": partial(OnnxParser, trt)}
    return module_like(trt, "tensorrt", driver, init_libnvinfer_plugins=lambda logger, namespace: True, **classes)


class ITensor(Checked):
    def __init__(self, trt, name, dtype, shape=()):
        super().__init__(trt)
        vars(self).update(name=name, dtype=dtype, shape=shape, is_shape_tensor=False)


class ILayer(Checked):
    def __init__(self, trt, node, dtype):
        super().__init__(trt)
        kind = {"QuantizeLinear": "QUANTIZE", "DequantizeLinear": "DEQUANTIZE"}.get(node.op_type, "IDENTITY")
        vars(self).update(name=node.name, type=getattr(trt.LayerType, kind), num_outputs=1, precision_is_set=False)
        self._output, self._output_type = ITensor(trt, node.output[0], dtype), None

    def get_output(self, index):
        return self._output

    def set_output_type(self, index, dtype):
        self._output_type = dtype


class INetworkDefinition(Checked):
    num_inputs = 1

    def __iter__(self):
        return iter(self._layers)

    def get_input(self, index):
        return ITensor(self._trt, INPUT, self._trt.uint8, (-1, -1, -1, 3))

    def get_flag(self, flag):
        return bool(self._flags >> int(flag) & 1)


class OnnxParser(Checked):
    num_errors = 0

    def __init__(self, trt, network, logger):
        super().__init__(trt)
        self._network, self._logger = network, logger

    def parse(self, data):
        import onnx

        graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(data)).graph
        types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
        dtypes = {onnx.TensorProto.FLOAT: self._trt.float32, onnx.TensorProto.FLOAT16: self._trt.float16}
        network, constants = self._network, {tensor.name for tensor in graph.initializer}
        network._data, network._graph, network._types = data, graph, types
        network._layers = [
            ILayer(self._trt, node, dtypes.get(types.get(node.output[0]), self._trt.int32)) for node in graph.node
        ]
        bare = [node for node in graph.node if node.op_type == "DequantizeLinear" and node.input[0] in constants]
        if self._trt.__version__.startswith("8.") and (bare or not network._flags & 1):
            self._logger.log(self._trt.ILogger.Severity.ERROR, "INT8 constants, or no EXPLICIT_BATCH")
            return False
        return True


class IOptimizationProfile(Checked):
    def set_shape(self, name, smallest, usual, largest):
        self._shapes = [tuple(smallest), tuple(usual), tuple(largest)]


class ITimingCache(Checked):
    def serialize(self):
        return self._data


class IBuilderConfig(Checked):
    DLA_core, default_device_type = -1, None

    def __init__(self, trt):
        super().__init__(trt)
        self._flags, self._profiles = {"TF32"}, []

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)

    def get_flag(self, flag):
        return flag.name in self._flags

    def set_preview_feature(self, feature, enable):
        (self._flags.add if enable else self._flags.discard)(feature.name)

    def set_memory_pool_limit(self, pool, size):
        self._flags.add(f"{pool.name} {size}")

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._shapes)
        return len(self._profiles) - 1

    @property
    def num_optimization_profiles(self):
        return len(self._profiles)

    def create_timing_cache(self, data):
        cache = ITimingCache(self._trt)
        cache._data = data or CACHE_HEADER
        return cache if cache._data.startswith(CACHE_HEADER) else None

    def set_timing_cache(self, cache, ignore_mismatch):
        self._cache = cache
        return True

    def get_timing_cache(self):
        return self._cache


class Builder(Checked):
    def __init__(self, trt, driver, logger):
        super().__init__(trt)
        self._machine, self._logger = driver.machine, logger
        vars(self)["num_DLA_cores"] = 2 if driver.machine.is_jetson else 0

    def create_network(self, flags=0):
        network = INetworkDefinition(self._trt)
        network._flags = flags
        return network

    def create_builder_config(self):
        return IBuilderConfig(self._trt)

    def create_optimization_profile(self):
        return IOptimizationProfile(self._trt)

    def build_serialized_network(self, network, config):
        strong_flag = getattr(self._trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        has_no_weak_typing = not hasattr(self._trt.BuilderFlag, "FP16")
        is_strong = has_no_weak_typing or (strong_flag is not None and network.get_flag(strong_flag))
        flags, uses_dla = config._flags, config.default_device_type == self._trt.DeviceType.DLA
        has_qdq = any(node.op_type == "QuantizeLinear" for node in network._graph.node)
        faults = {
            "A strongly typed network takes no precision flags": is_strong and flags & {"FP16", "INT8"},
            "Q/DQ nodes need the INT8 flag": has_qdq and not is_strong and "INT8" not in flags,
            "Constraints cannot be both obeyed and preferred": len({f for f in flags if "CONSTRAINTS" in f}) > 1,
            "Some layers cannot run on the DLA": uses_dla and (has_qdq or "GPU_FALLBACK" not in flags),
            "Could not find any implementation": is_strong and self._machine.defect == "strong typing fails",
        }
        for message in (message for message, applies in faults.items() if applies):
            self._logger.log(self._trt.ILogger.Severity.ERROR, message)
            return None
        if uses_dla and self._machine.defect != "nothing fits the DLA":
            layers = [{"Name": "{ForeignNode[/yolo/model.0/conv/Conv]}", "LayerType": "DLA"}]
        else:
            layers = _convolutions(network, len(config._profiles), obeys_types=is_strong or "FP16" in flags)
        pins = {f"pinned {layer.name}" for layer in network if layer._output_type is not None}
        config._cache._data += b"."
        plan = uuid.uuid4().bytes
        remember(self._machine, plan, Blueprint(network._data, config._profiles, flags | pins, layers, config.DLA_core))
        return plan


def _convolutions(network, profiles, obeys_types):
    dequantised = {node.output[0] for node in network._graph.node if node.op_type == "DequantizeLinear"}
    layers = []
    for mark in ["", *(f" [profile {index}]" for index in range(1, profiles))]:
        for node, layer in zip(network._graph.node, network, strict=True):
            if node.op_type == "Conv":
                kind = "Int8" if node.input[1] in dequantised else layer._output.dtype.name if obeys_types else "FP32"
                inputs = [{"Dimensions": [1, 8, 4, 4], "Format/Datatype": f"Row major linear {kind}"}]
                layers.append({"Name": node.name + mark, "LayerType": "CaskConvolution", "Inputs": inputs})
    return layers
