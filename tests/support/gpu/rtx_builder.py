"""TensorRT-RTX's real parser and builder, noting what each plan was built from."""

from .tensorrt_runtime import INPUT, Blueprint, module_like, remember


def module(trt, driver):
    parsed = []

    class OnnxParser(trt.OnnxParser):
        def parse(self, graph):
            parsed[:] = [graph]
            return super().parse(graph)

    class Builder(trt.Builder):
        def create_optimization_profile(self):
            vars(self).setdefault("profiles", []).append(super().create_optimization_profile())
            return self.profiles[-1]

        def build_serialized_network(self, network, config):
            if driver.machine.defect == "no capture" and config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION):
                return None
            plan = super().build_serialized_network(network, config)
            targets = [config.get_compute_capability(index).name for index in range(config.num_compute_capabilities)]
            runs_here = f"SM{driver.machine.sm}" in targets or (not targets and driver.machine.sm >= 80)
            if plan is not None and runs_here:
                profiles = [[tuple(shape) for shape in profile.get_shape(INPUT)] for profile in self.profiles]
                flags = {name for name, flag in trt.BuilderFlag.__members__.items() if config.get_flag(flag)}
                remember(driver.machine, bytes(plan), Blueprint(parsed[0], profiles, flags))
            return plan

    return module_like(trt, "tensorrt_rtx", driver, Builder=Builder, OnnxParser=OnnxParser)
