"""A stand-in for TensorRT's runtime. ONNX Runtime runs the graph that a plan was built from."""

import hashlib
import json
import pickle
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from .bindings import Checked
from .driver import Refused

INPUT, WORKING_MEMORY = "images", 4096


class Blueprint(NamedTuple):
    """What a builder was given."""

    graph: bytes
    profiles: list
    flags: set
    """The names of its builder flags and preview features."""
    layers: list = ()
    """For the inspector."""
    dla_core: int = -1


def remember(machine, plan, blueprint):
    _path(machine, plan).write_bytes(pickle.dumps(tuple(blueprint)))


def recall(machine, plan):
    return Blueprint(*pickle.loads(_path(machine, plan).read_bytes())) if _path(machine, plan).exists() else None


def _path(machine, plan):
    return Path(machine.folder, hashlib.sha256(plan).hexdigest())


def module_like(trt, name, driver, **builder_classes):
    """The real module, with stand-ins for the classes that need a GPU."""
    module = ModuleType(name)
    vars(module).update({key: value for key, value in vars(trt).items() if not key.startswith("__")})
    vars(module).update(__version__=trt.__version__, Runtime=partial(Runtime, trt, driver), **builder_classes)
    module.ICudaEngine = ICudaEngine
    return module


class Runtime(Checked):
    def __init__(self, trt, driver, logger):
        super().__init__(trt)
        self._driver, self._logger, self._device = driver, logger, driver.current_device
        self.DLA_core = -1

    def deserialize_cuda_engine(self, plan):
        blueprint = recall(self._driver.machine, bytes(plan))
        if blueprint is None or blueprint.dla_core != self.DLA_core:
            return self._refuse("The engine plan file is not compatible with this version of TensorRT")
        return ICudaEngine(self, blueprint)

    def _refuse(self, message, result=None):
        self._logger.log(self._trt.ILogger.Severity.ERROR, message)
        return result


class ICudaEngine(Checked):
    def __init__(self, runtime, blueprint):
        import onnxruntime

        super().__init__(runtime._trt)
        self._runtime, self._blueprint, self._driver = runtime, blueprint, runtime._driver
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self._session, self._profiles_in_use = onnxruntime.InferenceSession(blueprint.graph, options), []
        self._outputs = [output.name for output in self._session.get_outputs()]
        vars(self).update(device_memory_size_v2=WORKING_MEMORY, num_io_tensors=1 + len(self._outputs))

    def __del__(self):
        if self._driver.context_users < 1:
            self._driver.broken_rules.append("an engine outlived its CUDA context")

    def create_execution_context(self, how=None):
        strategy = how._strategy if isinstance(how, IRuntimeConfig) else how
        is_user_managed = getattr(strategy, "name", None) == "USER_MANAGED"
        if "REQUIRE_USER_ALLOCATION" in self._blueprint.flags and not is_user_managed:
            return self._runtime._refuse("Execution context creation requires the kUSER_MANAGED allocation strategy.")
        return IExecutionContext(self, is_user_managed, how if isinstance(how, IRuntimeConfig) else None)

    def create_runtime_config(self):
        return IRuntimeConfig(self._trt)

    def create_engine_inspector(self):
        inspector = EngineInspector(self._trt)
        inspector._layers = self._blueprint.layers
        return inspector

    def get_device_memory_size_for_profile_v2(self, index):
        return WORKING_MEMORY

    def get_tensor_name(self, index):
        return (INPUT, *self._outputs)[index]

    def get_tensor_mode(self, name):
        return self._trt.TensorIOMode.INPUT if name == INPUT else self._trt.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return self._trt.uint8 if name == INPUT else self._trt.float32

    def get_tensor_format(self, name, profile=0):
        return self._trt.TensorFormat.LINEAR

    def is_shape_inference_io(self, name):
        return False


class EngineInspector(Checked):
    def get_engine_information(self, form):
        return json.dumps({"Layers": self._layers})


class IRuntimeConfig(Checked):
    _strategy = _cache = dynamic_shapes_kernel_specialization_strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        cache = IRuntimeCache(self._trt)
        cache._shapes = set()
        return cache

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class IRuntimeCache(Checked):
    def serialize(self):
        return json.dumps(sorted(self._shapes)).encode()

    def deserialize(self, blob):
        self._shapes |= set(map(tuple, json.loads(blob)))
        return True


class IExecutionContext(Checked):
    def __init__(self, engine, is_user_managed, config):
        super().__init__(engine._trt)
        self._engine, self._driver, self._refuse = engine, engine._driver, engine._runtime._refuse
        self._lacks_memory, self._config = is_user_managed, config
        self._addresses, self._allocators, self._shape, self._has_run, self._profiler = {}, {}, None, False, None
        self._is_8_6 = self._trt.__version__.startswith("8.")
        self._profile = -1 if self._is_8_6 and engine._profiles_in_use else 0
        engine._profiles_in_use.append(self._profile)

    @property
    def active_optimization_profile(self):
        return self._profile

    def set_optimization_profile_async(self, index, stream):
        in_use, may_share = self._engine._profiles_in_use, "PROFILE_SHARING_0806" in self._engine._blueprint.flags
        in_use.remove(self._profile)
        if self._is_8_6 and index in in_use and not may_share:
            return self._refuse(f"Profile {index} has been chosen by another IExecutionContext", False)
        in_use.append(index)
        self._profile, self._shape = index, None
        return index < len(self._engine._blueprint.profiles)

    def set_input_shape(self, name, shape):
        if self._profile < 0:
            return self._refuse("No optimization profile has been selected", False)
        smallest, _, largest = self._engine._blueprint.profiles[self._profile]
        if name != INPUT or not (np.less_equal(smallest, shape).all() and np.less_equal(shape, largest).all()):
            return self._refuse("The shape does not satisfy the optimization profile", False)
        self._shape, self._has_run = tuple(shape), False
        return True

    def get_tensor_shape(self, name):
        return self._shape

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return name in (INPUT, *self._engine._outputs)

    def get_tensor_address(self, name):
        return self._addresses.get(name, 0)

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator
        return True

    def set_device_memory(self, address, size):
        self._lacks_memory = address % 256 or size < WORKING_MEMORY or not self._driver.allocation_at(address, size)

    def is_stream_capturable(self, stream):
        return "REQUIRE_USER_ALLOCATION" in self._engine._blueprint.flags

    def execute_async_v3(self, stream):
        if self._shape is None or self._lacks_memory or len(self._addresses) + len(self._allocators) < 3:
            return self._refuse("A shape, an address or the working memory has not been set", False)
        if self._driver.current_device != self._engine._runtime._device:
            self._driver.broken_rules.append("an engine ran while another device was current")
        if self._driver.is_capturing(stream):
            self._check_capture(stream)
        self._compile()
        self._has_run = True
        try:
            self._driver.check_context()
            self._driver.enqueue(stream, partial(self._run, self._shape, dict(self._addresses)))
            if self._allocators:  # they are told the shapes before this call returns
                self._driver._cuStreamSynchronize(stream)
        except Refused as refusal:
            return self._refuse(f"Cuda Runtime ({refusal.args[0].name})", False)
        return True

    def _check_capture(self, stream):
        is_rtx = hasattr(self._real, "is_stream_capturable")
        strategy = getattr(self._config, "dynamic_shapes_kernel_specialization_strategy", None)
        rules = {
            "the first run at a shape was captured": not self._has_run,
            "work on the DLA was captured": self._engine._blueprint.dla_core >= 0,
            "an engine that cannot be captured was": is_rtx and not self.is_stream_capturable(stream),
            "kernels that are replaced later were captured": is_rtx and getattr(strategy, "name", "LAZY") == "LAZY",
        }
        self._driver.broken_rules += [rule for rule, is_broken in rules.items() if is_broken]

    def _compile(self):
        cache = self._config and self._config._cache
        if not self._has_run and not (cache and self._shape in cache._shapes):
            self._driver.launched.add("the compiler")
            if cache:
                cache._shapes.add(self._shape)

    def _run(self, shape, addresses):
        if shape != self._shape:
            self._driver.broken_rules.append("a graph was replayed after its context's shape had changed")
        images = self._driver.view(addresses[INPUT], shape, np.uint8)
        for name, output in zip(self._engine._outputs, self._engine._session.run(None, {INPUT: images}), strict=True):
            if allocator := self._allocators.get(name):
                addresses[name] = allocator.reallocate_output(name, 0, output.nbytes, 256)
                allocator.notify_shape(name, output.shape)
            is_wrong = self._driver.machine.defect == "the engine is wrong"
            self._driver.view(addresses[name], output.shape, np.float32)[:] = output[:, ::-1] if is_wrong else output
        if profiler := vars(self).get("profiler"):
            profiler.report_layer_time("/yolo/model.0/conv", 0.5)
