# FORWARD
from hrope.audit import audit as audit
from hrope.audit import check_encoding as check_encoding
from hrope.audit.faults import require_sound as require_sound
