"""All that a rule needs: `assumed()` while Dynamo traces, a `Trace` to read that from, and a cursor."""

from tripguard._dynamo.assumptions import assumed, tracer
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import PASS, Patches
from tripguard._dynamo.strict.framework import backend_key
from tripguard._dynamo.strict.framework.assembly import traces_strictly
from tripguard._dynamo.strict.framework.cursor import GuardCursor, assume, strict_guard
from tripguard._dynamo.strict.framework.trace import UNREACHABLE, SourceValues, Trace
from tripguard._dynamo.strict.waivers import Label
