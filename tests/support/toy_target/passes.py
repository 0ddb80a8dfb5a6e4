from mqa_deploy.graph_opt.common_passes import PORTABLE

PASSES = PORTABLE
