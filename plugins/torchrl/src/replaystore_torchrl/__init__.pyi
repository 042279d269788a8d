from ._buffer import as_buffer as as_buffer
from ._storage import as_storage as as_storage
