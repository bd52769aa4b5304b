"""The Triton kernels of the dynamic routing step.

No vote is ever formed. For one parent, the weight of a block of children is a matrix W [D, children × 8], and

    V · x = poses · (x W)          Σ_i c_i V_i = (c poses) Wᵀ

so every sum is a matrix product over a block of images. x W is called x's projection.
"""

import triton
import triton.language as tl

from capsulate.ops.dynamic_routing import fused

CHILD_SIZE = tl.constexpr(fused.CHILD_SIZE)

# Layers and batches of different sizes share one binary.
kernel = triton.jit(do_not_specialize=["images", "children", "parents", "size", "chunk"])


@triton.jit
def _dot(left, right, total=None):
    # The default rounds both sides to TF32.
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def _block(rows, row_count, first_column, column_count, row_stride, COLUMNS: tl.constexpr):
    """Return the offsets and the mask of a block of a matrix."""
    columns = first_column + tl.arange(0, COLUMNS)
    offsets = rows.to(tl.int64)[:, None] * row_stride + columns[None, :]
    return offsets, (rows < row_count)[:, None] & (columns < column_count)[None, :]


@triton.jit
def _load(pointer, block):
    offsets, mask = block
    return tl.load(pointer + offsets, mask, 0.0)


@triton.jit
def _store(pointer, block, values):
    offsets, mask = block
    tl.store(pointer + offsets, values, mask)


@triton.jit
def _child_block(image, first, sizes, CHILDREN: tl.constexpr, WIDTH: tl.constexpr):
    """Return the block [images, children × WIDTH] of a tensor [N, children, WIDTH]."""
    images, children, _, _ = sizes
    return _block(image, images, first * WIDTH, children * WIDTH, children * WIDTH, CHILDREN * WIDTH)


@triton.jit
def _parent_block(image, parent, sizes, SIZE: tl.constexpr):
    """Return the block [images, D] of a tensor [N, parents, D]."""
    images, _, parents, size = sizes
    return _block(image, images, parent * size, (parent + 1) * size, parents * size, SIZE)


@triton.jit
def _weight_block(first, parent, sizes, CHILDREN: tl.constexpr, SIZE: tl.constexpr):
    """Return the block [D, children × 8] of the weight."""
    _, children, parents, size = sizes
    entry, column = tl.arange(0, SIZE)[:, None], tl.arange(0, CHILDREN * CHILD_SIZE)[None, :]
    child = first + column // CHILD_SIZE
    offsets = ((child.to(tl.int64) * parents + parent) * size + entry) * CHILD_SIZE + column % CHILD_SIZE
    return offsets, (entry < size) & (child < children)


@triton.jit
def _by_child(values):
    """Reshape [images, children × 8] to [images, children, 8]."""
    return tl.reshape(values, (values.shape[0], values.shape[1] // CHILD_SIZE, CHILD_SIZE))


@triton.jit
def _agreement(poses, projection):
    """Return each vote's product with the vector that was projected, [images, children]."""
    return tl.sum(_by_child(poses * projection), 2)


@triton.jit
def _scale(values, factors):
    """Multiply [images, children × 8] by one factor for each child, [images, children]."""
    return tl.reshape(_by_child(values) * factors[:, :, None], values.shape)


@triton.jit
def _assign(poses, agreed, weight, normalisers):
    # Another kernel rounded the same logits, maybe otherwise.
    return tl.exp(tl.minimum(_agreement(poses, _dot(agreed, weight)) - normalisers, 0.0))


@triton.jit
def _differentiate_softmax(assignments, poses, d_total, weight, baselines):
    return assignments * (_agreement(poses, _dot(d_total, weight)) - baselines)


@kernel
def sum_over_parents(
    poses_ptr, weight_ptr, agreed_ptr, d_total_ptr, normalisers_ptr, baselines_ptr, d_poses_ptr,
    images, children, parents, size,
    IMAGES: tl.constexpr, CHILDREN: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """Run one online softmax over the parents, for a block of children and images.

    With `agreed` it gives each child's normaliser, the logsumexp of its logits. With `d_total` it gives the poses'
    gradient. With both it also gives each child's baseline, the mean of its assignments' gradients under them.
    """
    sizes, blocks = (images, children, parents, size), tl.cdiv(children, CHILDREN)
    first, image = tl.program_id(0) % blocks * CHILDREN, tl.program_id(0) // blocks * IMAGES + tl.arange(0, IMAGES)
    pose_block = _child_block(image, first, sizes, CHILDREN, CHILD_SIZE)
    poses = _load(poses_ptr, pose_block)
    peak = tl.full((IMAGES, CHILDREN), -float("inf"), tl.float32)
    mass, baselines = tl.zeros((IMAGES, CHILDREN), tl.float32), tl.zeros((IMAGES, CHILDREN), tl.float32)
    d_poses, mean_projection = tl.zeros(poses.shape, tl.float32), tl.zeros(poses.shape, tl.float32)
    for parent in range(parents):
        weight = _load(weight_ptr, _weight_block(first, parent, sizes, CHILDREN, SIZE))
        parent_block = _parent_block(image, parent, sizes, SIZE)
        if agreed_ptr is None:
            d_poses = _dot(_load(d_total_ptr, parent_block), weight, d_poses)
        else:
            projection = _dot(_load(agreed_ptr, parent_block), weight)
            logits = _agreement(poses, projection)
            higher = tl.maximum(peak, logits)
            decay, odds, peak = tl.exp(peak - higher), tl.exp(logits - higher), higher
            mass = mass * decay + odds
            if d_total_ptr is not None:
                d_projection = _dot(_load(d_total_ptr, parent_block), weight)
                d_assignments = _agreement(poses, d_projection)
                baselines = baselines * decay + odds * d_assignments
                d_poses = _scale(d_poses, decay) + _scale(d_projection + _scale(projection, d_assignments), odds)
                mean_projection = _scale(mean_projection, decay) + _scale(projection, odds)

    if agreed_ptr is None:
        _store(d_poses_ptr, pose_block, d_poses / parents)
    else:
        child_block = _child_block(image, first, sizes, CHILDREN, 1)
        _store(normalisers_ptr, child_block, peak + tl.log(mass))
        if d_total_ptr is not None:
            _store(baselines_ptr, child_block, baselines / mass)
            _store(d_poses_ptr, pose_block, _scale(d_poses - _scale(mean_projection, baselines / mass), 1 / mass))


@kernel
def sum_over_children(
    poses_ptr, weight_ptr, agreed_ptr, d_total_ptr, normalisers_ptr, baselines_ptr, sums_ptr,
    images, children, parents, size, chunk,
    IMAGES: tl.constexpr, CHILDREN: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """Sum the votes of `chunk` children for one parent and a block of images, into [chunks, N, parents, D].

    Weighted by their assignments they give the total. With `d_total` they are weighted by their logits' gradients,
    and give the gradient of `agreed`.
    """
    sizes, start = (images, children, parents, size), tl.program_id(1) * chunk
    parent, image = tl.program_id(0) % parents, tl.program_id(0) // parents * IMAGES + tl.arange(0, IMAGES)
    parent_block = _parent_block(image, parent, sizes, SIZE)
    sums = tl.zeros((IMAGES, SIZE), tl.float32)
    for first in range(start, tl.minimum(start + chunk, children), CHILDREN):
        poses = _load(poses_ptr, _child_block(image, first, sizes, CHILDREN, CHILD_SIZE))
        weight = _load(weight_ptr, _weight_block(first, parent, sizes, CHILDREN, SIZE))
        if agreed_ptr is not None:
            child_block = _child_block(image, first, sizes, CHILDREN, 1)
            factors = _assign(poses, _load(agreed_ptr, parent_block), weight, _load(normalisers_ptr, child_block))
            if d_total_ptr is not None:
                d_total, baselines = _load(d_total_ptr, parent_block), _load(baselines_ptr, child_block)
                factors = _differentiate_softmax(factors, poses, d_total, weight, baselines)
            poses = _scale(poses, factors)
        sums = _dot(poses, tl.trans(weight), sums)
    if agreed_ptr is None:
        sums /= parents
    _store(sums_ptr + tl.program_id(1).to(tl.int64) * images * parents * size, parent_block, sums)


@kernel
def sum_over_images(
    poses_ptr, weight_ptr, agreed_ptr, d_total_ptr, normalisers_ptr, baselines_ptr, d_weight_ptr,
    images, children, parents, size,
    IMAGES: tl.constexpr, CHILDREN: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """Sum the weight's gradient for one parent and a block of children, in registers over the whole batch."""
    sizes = (images, children, parents, size)
    parent, first = tl.program_id(0) % parents, tl.program_id(0) // parents * CHILDREN
    weight_block = _weight_block(first, parent, sizes, CHILDREN, SIZE)
    weight = _load(weight_ptr, weight_block)
    d_weight = tl.zeros(weight.shape, tl.float32)
    for first_image in range(0, images, IMAGES):
        image = first_image + tl.arange(0, IMAGES)
        poses = _load(poses_ptr, _child_block(image, first, sizes, CHILDREN, CHILD_SIZE))
        parent_block = _parent_block(image, parent, sizes, SIZE)
        d_total = _load(d_total_ptr, parent_block)
        if agreed_ptr is not None:
            agreed, child_block = _load(agreed_ptr, parent_block), _child_block(image, first, sizes, CHILDREN, 1)
            assignments = _assign(poses, agreed, weight, _load(normalisers_ptr, child_block))
            d_logits = _differentiate_softmax(assignments, poses, d_total, weight, _load(baselines_ptr, child_block))
            d_weight = _dot(tl.trans(agreed), _scale(poses, d_logits), d_weight)
            poses = _scale(poses, assignments)
        d_weight = _dot(tl.trans(d_total), poses, d_weight)
    if agreed_ptr is None:
        d_weight /= parents
    _store(d_weight_ptr, weight_block, d_weight)
