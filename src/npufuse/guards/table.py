"""Which functions get which guard.

Each row is a rule, a module or a class in it, and names there. A name that this torch lacks is passed over.
"""

from functools import partial

from npufuse.guards import rules
from npufuse.guards.blame import shows_warning
from npufuse.guards.op_calls import calls_op
from npufuse.guards.patches import Rule
from npufuse.refusal import Flush
from npufuse.torch_private import guarded as names

_setting, _flushes = partial(rules.flushes, Flush.SETTING), partial(rules.flushes, Flush.OPAQUE)

TABLE: list[tuple[Rule, str, str]] = [
    # Memory that is read or handed out with no dispatch.
    (rules.reads, "torch:Tensor", "tolist __repr__"),
    (rules.reads_number, "torch:Tensor", "item __float__ __int__ __index__ __bool__ __complex__"),
    (rules.reads, "torch:", "set_rng_state"),
    (rules.reads, "torch.random:", "set_rng_state"),
    (rules.writes, "torch:Tensor", "untyped_storage"),
    (rules.writes, "torch:UntypedStorage", f"resize_ {names.STORAGE_ACCESSES}"),
    (rules.makes_array, "torch:Tensor", "numpy"),
    (rules.gives_pointer, "torch:Tensor", "data_ptr const_data_ptr"),
    (rules.gives_pointer, "torch:UntypedStorage", "data_ptr"),
    (rules.slices, "torch:UntypedStorage", "__getitem__"),
    (rules.exports, "torch:Tensor", "__dlpack__"),
    (rules.exports, "torch:", "to_dlpack"),
    (rules.exports, "torch.utils.dlpack:", "to_dlpack"),
    (rules.opaque, "torch:Tensor", "apply_ map_ map2_"),
    (rules.opaque, "torch:ScriptFunction", "__call__ save save_to_buffer"),
    (rules.opaque, "torch.onnx:", "export"),
    *((rules.opaque, *row) for row in names.OPAQUE_CALLS),
    *((_flushes, *row) for row in names.FLUSHING_CALLS),
    # Composite ops, whose kernels run above the mode.
    (rules.unseen_op, "torch:", f"{names.DIRECT_OPS} {names.BRANCHING_OPS}"),
    (rules.unseen_op, "torch:Tensor", "quantile nanquantile pinverse"),
    (rules.unseen_op, "torch.linalg:", names.BRANCHING_LINALG),
    (rules.unseen_op, names.FUNCTIONS_FOR_NN, "nuclear_norm"),
    (rules.unseen_if_spectral, "torch.linalg:", "norm matrix_norm"),
    (rules.constructs, "torch:Tensor", "__new__"),
    *((calls_op, *row) for row in names.OP_CALLS),
    (rules.looks_up_by_identity, *names.SCRIPT_LOOKUP),
    # Settings that a pending call must not see change.
    *((_setting, *row) for row in names.NUMERIC_SETTINGS),
    (_setting, "torch:", "set_flush_denormal"),
    (_setting, "torch.backends:ContextProp", "__set__"),
    # Ways to hand tensors to another thread. A condition is behind queues, events, futures, semaphores and barriers.
    (rules.hands_over, "threading:Thread", "start"),
    (rules.hands_over, "threading:Condition", "__enter__ notify"),
    (rules.hands_over, "concurrent.futures.thread:ThreadPoolExecutor", "submit"),
    (rules.hands_over, "multiprocessing.pool:Pool", "apply_async map map_async starmap starmap_async"),
    (rules.hands_over, "multiprocessing.pool:Pool", "imap imap_unordered"),
    (rules.hands_over, "asyncio.base_events:BaseEventLoop", "call_soon_threadsafe"),
    (shows_warning, "warnings:", "_showwarnmsg"),
]
