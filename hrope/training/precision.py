# FORWARD
from hrope.training.hardware import has_native_bf16 as has_native_bf16
