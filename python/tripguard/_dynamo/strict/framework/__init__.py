"""All that a rule needs: `notes` while Dynamo traces, a `Trace` to read them from, a cursor to add guards."""

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import PASS, Patches
from tripguard._dynamo.strict.framework import backend_key, notes
from tripguard._dynamo.strict.framework.assembly import traces_strictly
from tripguard._dynamo.strict.framework.cursor import GuardCursor, strict_guard
from tripguard._dynamo.strict.framework.trace import UNREACHABLE, Reader, Trace
from tripguard._dynamo.strict.waivers import Label
