# FORWARD
from hrope.explorer.views import ForwardPass as read
