"""Whether this torch has every private name that we use. A test keeps the lists complete."""

from functools import reduce

from native_core.base.interrupts import reraise_interrupt

NEEDED = """
    torch.Tensor._is_zerotensor
    torch._C.DisableTorchFunction
    torch._C._AutoDispatchBelowADInplaceOrView
    torch._C._AutoDispatchBelowAutograd
    torch._C._after_autograd_keyset
    torch._C._any_requires_grad
    torch._C._autograd._get_current_graph_task_keep_graph
    torch._C._autograd._top_saved_tensors_default_hooks
    torch._C._current_graph_task_id
    torch._C._data_address
    torch._C._dispatch_dump
    torch._C._dispatch_get_computed_kernel_for_dispatch_key
    torch._C._dispatch_has_computed_kernel_for_dispatch_key
    torch._C._dispatch_has_kernel
    torch._C._dispatch_has_kernel_for_dispatch_key
    torch._C._dispatch_key_for_device
    torch._C._dispatch_library
    torch._C._dispatch_tls_is_dispatch_key_excluded
    torch._C._dynamo.eval_frame._FrameAction
    torch._C._dynamo.eval_frame._FrameExecStrategy
    torch._C._dynamo.eval_frame.set_code_exec_strategy
    torch._C._get_schema
    torch._C._has_storage
    torch._C._is_any_autocast_enabled
    torch._C._parse_dispatch_key
    torch._C._profiler.RecordScope
    torch._C._profiler._ExperimentalConfig
    torch._C._profiler._RecordFunctionFast
    torch._C._storage_id
    torch._guards.detect_fake_mode
    torch._is_device_backend_autoload_enabled
    torch._ops.OpOverload
    torch._ops.OperatorBase
    torch._ops._OpNamespace
    torch.autograd._disable_profiler
    torch.autograd._enable_profiler
    torch.autograd._enable_record_function
    torch.autograd._prepare_profiler
    torch.autograd._profiler_enabled
    torch.autograd.profiler._prepare_profiler
    torch.cuda._exchange_device
    torch.cuda._maybe_exchange_device
    torch.cuda._queued_calls
    torch.utils._python_dispatch.TorchDispatchMode
    torch.utils._pytree.tree_leaves
    torch.utils._pytree.tree_map_only
""".split()
NEEDED_ON_GPUS = ["torch._C._cuda_getCurrentRawStream"]


def missing_name() -> str | None:
    import torch

    on_gpus = NEEDED_ON_GPUS if torch.version.cuda or torch.version.hip else []
    for name in NEEDED + on_gpus:
        try:
            reduce(getattr, name.split(".")[1:], torch)
        except AttributeError as error:
            reraise_interrupt(error)
            return name
    return None
