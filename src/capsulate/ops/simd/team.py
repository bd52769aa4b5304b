"""Calling a compiled function from OpenMP's threads. None of them enters Python, so none waits for the GIL."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_TASK = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
_GOMP_PARALLEL = ir.FunctionType(ir.VoidType(), [ir.PointerType(_TASK), cgutils.voidptr_t, *[cgutils.int32_t] * 2])


def _define_task(context, module, compiled, job_type):
    """Define a C function that takes shares of a job until none is left.

    The job is (counter, shares, items, arguments, succeeded).
    """
    task = ir.Function(module, _TASK, module.get_unique_name("take_shares"))
    task.linkage = "internal"
    builder = ir.IRBuilder(task.append_basic_block())
    job = builder.load(builder.bitcast(task.args[0], ir.PointerType(job_type)))
    counter, shares, items, arguments, succeeded = cgutils.unpack_tuple(builder, job)
    take = task.append_basic_block()
    builder.branch(take)
    builder.position_at_end(take)
    share = builder.atomic_rmw("add", counter, shares.type(1), "monotonic")
    with builder.if_then(builder.icmp_signed(">=", share, shares)):
        builder.ret_void()
    bounds = [builder.sdiv(builder.mul(items, edge), shares) for edge in (share, builder.add(share, shares.type(1)))]
    values = [share, *bounds, *cgutils.unpack_tuple(builder, arguments)]
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
    with builder.if_then(status.is_error):
        builder.store(cgutils.false_bit, succeeded)
    builder.branch(take)
    return task


def on_team(function):
    """Return an intrinsic that runs function(share, start, stop, *arguments) for every share, and says if none raised.

    `parallel` is the address of GOMP_parallel. If it is 0, the calling thread takes what shares `counter` has left.
    """

    @intrinsic
    def run(_, counter, shares, items, parallel, threads, arguments):
        compiled = function.get_compile_result(types.none(*[types.int64] * 3, *arguments))

        def emit(context, builder, signature, values):
            context.add_linking_libs([compiled.library])
            succeeded = cgutils.alloca_once_value(builder, cgutils.true_bit)
            next_share = context.make_helper(builder, counter, values[0]).data
            job = cgutils.make_anonymous_struct(builder, [next_share, values[1], values[2], values[5], succeeded])
            task = _define_task(context, builder.module, compiled, job.type)
            address = builder.bitcast(cgutils.alloca_once_value(builder, job), cgutils.voidptr_t)
            with builder.if_else(cgutils.is_null(builder, values[3])) as (alone, together):
                with alone:
                    builder.call(task, [address])
                with together:
                    start = builder.inttoptr(values[3], ir.PointerType(_GOMP_PARALLEL))
                    builder.call(start, [task, address, builder.trunc(values[4], cgutils.int32_t), cgutils.int32_t(0)])
            return builder.load(succeeded)

        return types.boolean(counter, *[types.int64] * 4, arguments), emit

    return run
