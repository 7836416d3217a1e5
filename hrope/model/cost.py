# FORWARD
from hrope.training.cost import flops_per_token as flops_per_token
from hrope.training.cost import parameter_count as parameter_count
from hrope.training.cost import training_bytes as training_bytes
