# FORWARD
from hrope.model.capture import NextToken as NextToken
