# FORWARD
from hrope.explorer.views import ForwardPass as read  # noqa: F401
