"""The Triton kernels of the EM step.

A site is one parent position in one image. A tile has the axes [row, inner, column, children, parents], and
as many pairs of child and parent as its program has threads. Each thread thus keeps one pair's 4×4 matrices in
registers: a vote is poses[row, inner] × weight[inner, column], summed over `inner`.

What a loop reads is laid out with the parents last, padded to PARENTS, so that neighbouring threads read
neighbouring words: the weight as [weight rows, 16, PARENTS], and the records of `pack_records`.
"""

import triton
import triton.language as tl

from capsulate.ops.em_routing import step

MASS_EPSILON = tl.constexpr(step.MASS_EPSILON)
# Triton deals a load's last axes to the threads first, but 3.6 its first. There the tile is mirrored, or it spills.
MIRRORED = tl.constexpr(triton.__version__.startswith("3.6."))
ROW, INNER, COLUMN, CHILD, PARENT = (tl.constexpr(4 - axis if MIRRORED else axis) for axis in range(5))
# Where each field starts in a site's record, [RECORD_ROWS, PARENTS].
CENTRE, LINEAR, QUADRATIC, MEAN, PRECISION, CONSTANT, BIAS, RECORD_ROWS = (
    tl.constexpr(row) for row in (0, 16, 32, 48, 64, 80, 81, 82)
)

# Layers of different sizes share one binary.
kernel = triton.jit(do_not_specialize=["height", "width", "types", "parent_types", "size", "stride", "visits", "chunk"])


@triton.jit
def _along(AXIS: tl.constexpr, SIZE: tl.constexpr):
    """Return 0 to SIZE − 1 along one axis of a tile."""
    # Seeing contiguous words, Triton would spread a matrix over several threads to load it as vectors.
    indices = tl.max_contiguous(tl.arange(0, SIZE), 1)
    for axis in tl.static_range(5):
        if axis != AXIS:
            indices = tl.expand_dims(indices, axis)
    return indices


@triton.jit
def _entries(FIRST: tl.constexpr, SECOND: tl.constexpr):
    return _along(FIRST, 4) * 4 + _along(SECOND, 4)


@triton.jit
def _zero_matrices(like, FIRST: tl.constexpr, SECOND: tl.constexpr):
    """Return a 4×4 matrix of zeros along these axes for each thread."""
    return tl.zeros_like(like + _entries(FIRST, SECOND)).to(tl.float32)


@triton.jit
def _sum(values, AXIS: tl.constexpr):
    return tl.sum(values, AXIS, keep_dims=True)


@triton.jit
def _tile(CHILDREN: tl.constexpr, PARENTS: tl.constexpr):
    """Return each thread's child and parent. Loads through them share a layout, so nothing moves between threads."""
    return tl.broadcast(_along(CHILD, CHILDREN), _along(PARENT, PARENTS))


@triton.jit
def _window(layer):
    """Return (children under a site, weight rows, rows of sites, columns of sites)."""
    height, width, types, size, stride = layer
    whole = size == 0
    weight_rows = tl.maximum(size * size, 1) * types
    rows, columns = (height - size) // stride + 1, (width - size) // stride + 1
    children = tl.where(whole, height * width * types, weight_rows)
    return children, weight_rows, tl.where(whole, 1, rows), tl.where(whole, 1, columns)


@triton.jit
def _load_children(poses_ptr, site, child, layer):
    """Return (index among all children, poses, coordinates to add to the votes) of a site's children."""
    height, width, types, size, stride = layer
    rows, columns = _window(layer)[2:]
    span = tl.where(size == 0, width, size) * types
    row, in_row = child // span, child % span
    top = (site // (rows * columns)).to(tl.int64) * height + site // columns % rows * stride
    index = (top * width + site % columns * stride) * types + (row * width * types + in_row)
    entry, scale = _entries(ROW, COLUMN), (size == 0).to(tl.float32)
    down, right = row * (scale / height), in_row // types * (scale / width)
    # Adding −0 changes no float, so the compiler drops it for the other 14 entries.
    coordinates = tl.where(entry == 0, down, tl.where(entry == 1, right, -0.0))
    return index, tl.load(poses_ptr + index * 16 + _entries(ROW, INNER)), coordinates


@triton.jit
def _load_weight(weight_ptr, weight_row, parent, PARENTS: tl.constexpr):
    return tl.load(weight_ptr + weight_row.to(tl.int64) * 16 * PARENTS + parent + _entries(INNER, COLUMN) * PARENTS)


@triton.jit
def _cast_votes(poses_ptr, weight_ptr, site, child, parent, layer, PARENTS: tl.constexpr):
    """Return (index among all children, votes). Threads past a site's last child repeat it."""
    children, weight_rows = _window(layer)[:2]
    child = tl.minimum(child, children - 1)
    index, poses, coordinates = _load_children(poses_ptr, site, child, layer)
    return index, _sum(poses * _load_weight(weight_ptr, child % weight_rows, parent, PARENTS), INNER) + coordinates


@triton.jit
def _slots(site, parent, parent_types):
    """Return offsets in [sites, parent types] and [sites, parent types, 16]. Spare threads repeat the last parent."""
    slot = site.to(tl.int64) * parent_types + tl.minimum(parent, parent_types - 1)
    return slot, slot * 16 + _entries(ROW, COLUMN)


@triton.jit
def _load_gaussians(mean_ptr, precision_ptr, bias_ptr, site, parent, parent_types):
    slot, entries = _slots(site, parent, parent_types)
    bias = tl.where(parent < parent_types, tl.load(bias_ptr + slot), -float("inf"))
    return tl.load(mean_ptr + entries), tl.load(precision_ptr + entries), bias


@triton.jit
def _score(votes, gaussians):
    """Return the softmax and the logsumexp of the votes' scores over the parent types."""
    mean, precision, bias = gaussians
    logits = bias - 0.5 * _sum(_sum(precision * (votes - mean) * (votes - mean), COLUMN), ROW)
    peak = tl.max(logits, PARENT, keep_dims=True)
    odds = tl.exp(logits - peak)
    total = _sum(odds, PARENT)
    return odds / total, peak + tl.log(total)


@triton.jit
def _assign(votes, gaussians, normalisers_ptr, index):
    assignments, normaliser = _score(votes, gaussians)
    if normalisers_ptr is not None:
        # Another kernel rounded the same scores, maybe otherwise, and they can be huge.
        assignments *= tl.exp(tl.minimum(normaliser - tl.load(normalisers_ptr + index), 0.0))
    return assignments


@kernel
def window_normalisers(
    poses_ptr, weight_ptr, mean_ptr, precision_ptr, bias_ptr, normalisers_ptr,
    height, width, types, size, stride, parent_types,
    CHILDREN: tl.constexpr, PARENTS: tl.constexpr,
):  # fmt: skip
    """Write the logsumexp of each child's scores at one site, [sites, children]. A program takes one site."""
    site, layer = tl.program_id(0), (height, width, types, size, stride)
    lane, parent = _tile(CHILDREN, PARENTS)
    children = _window(layer)[0]
    gaussians = _load_gaussians(mean_ptr, precision_ptr, bias_ptr, site, parent, parent_types)
    for first in range(0, children, CHILDREN):
        child = first + lane
        _, votes = _cast_votes(poses_ptr, weight_ptr, site, child, parent, layer, PARENTS)
        _, normaliser = _score(votes, gaussians)
        tl.store(normalisers_ptr + site.to(tl.int64) * children + child, normaliser, (child < children) & (parent == 0))


@kernel
def sum_moments(
    poses_ptr, activations_ptr, weight_ptr, mean_ptr, precision_ptr, bias_ptr, normalisers_ptr,
    mass_ptr, centre_ptr, variance_ptr,
    height, width, types, size, stride, parent_types,
    CHILDREN: tl.constexpr, PARENTS: tl.constexpr,
):  # fmt: skip
    """Run the forward step, where `centre` is the new mean. A program makes one pass over the children of a site."""
    site, layer = tl.program_id(0), (height, width, types, size, stride)
    lane, parent = _tile(CHILDREN, PARENTS)
    children = _window(layer)[0]
    if mean_ptr is not None:
        gaussians = _load_gaussians(mean_ptr, precision_ptr, bias_ptr, site, parent, parent_types)
    mass = tl.zeros_like(lane).to(tl.float32)
    centre = _zero_matrices(lane, ROW, COLUMN)
    scatter = _zero_matrices(lane, ROW, COLUMN)
    for first in range(0, children, CHILDREN):
        index, votes = _cast_votes(poses_ptr, weight_ptr, site, first + lane, parent, layer, PARENTS)
        weights = tl.load(activations_ptr + index, first + lane < children, 0.0)
        if mean_ptr is not None:
            weights *= _assign(votes, gaussians, normalisers_ptr, index)
        else:
            weights /= parent_types
        # Welford's update, because E[V²] − E[V]² cancels when votes agree.
        share = weights / tl.where(mass + weights == 0, 1.0, mass + weights)
        deviation = votes - centre
        centre += share * deviation
        scatter += share * mass * deviation * deviation
        mass += weights

    # Chan's merge of the threads, about the mean that MASS_EPSILON has shrunk.
    total = _sum(mass, CHILD)
    scale = 1 / (total + MASS_EPSILON)
    mean = _sum(mass * scale * centre, CHILD)
    variance = _sum(scatter + mass * (centre - mean) * (centre - mean), CHILD) * scale
    parent = _along(PARENT, PARENTS)
    slot, entries = _slots(site, parent, parent_types)
    tl.store(mass_ptr + slot, total, parent < parent_types)
    tl.store(centre_ptr + entries, mean, parent < parent_types)
    tl.store(variance_ptr + entries, variance, parent < parent_types)


@triton.jit
def _record(records_ptr, site, parent, PARENTS: tl.constexpr):
    """Return pointers to the first row, and to the first 16 rows, of a site's record."""
    row_ptr = records_ptr + site.to(tl.int64) * RECORD_ROWS * PARENTS + parent
    return row_ptr, row_ptr + _entries(ROW, COLUMN) * PARENTS


@kernel
def pack_records(
    mass_ptr, centre_ptr, variance_ptr, d_mass_ptr, d_centre_ptr, d_variance_ptr, mean_ptr, precision_ptr, bias_ptr,
    records_ptr, parent_types, PARENTS: tl.constexpr,
):  # fmt: skip
    """Write all that the backward step needs of a site's parents. A program takes one site.

    With e = vote − centre, the gradient of a vote's weight is constant + Σ e (linear + quadratic e).
    """
    site, parent = tl.program_id(0), _along(PARENT, PARENTS)
    slot, entries = _slots(site, parent, parent_types)
    scale = 1 / (tl.load(mass_ptr + slot) + MASS_EPSILON)
    centre, quadratic = tl.load(centre_ptr + entries), tl.load(d_variance_ptr + entries) * scale
    # The weighted deviations sum to centre × MASS_EPSILON, not to 0, so the variance depends on the centre.
    linear = (tl.load(d_centre_ptr + entries) - 2 * MASS_EPSILON * quadratic * centre) * scale
    constant = tl.load(d_mass_ptr + slot) - _sum(_sum(quadratic * tl.load(variance_ptr + entries), COLUMN), ROW)
    row_ptr, rows_ptr = _record(records_ptr, site, parent, PARENTS)
    tl.store(rows_ptr + CENTRE * PARENTS, centre)
    tl.store(rows_ptr + LINEAR * PARENTS, linear)
    tl.store(rows_ptr + QUADRATIC * PARENTS, quadratic)
    tl.store(row_ptr + CONSTANT * PARENTS, constant)
    if mean_ptr is not None:
        mean, precision, bias = _load_gaussians(mean_ptr, precision_ptr, bias_ptr, site, parent, parent_types)
        tl.store(rows_ptr + MEAN * PARENTS, mean)
        tl.store(rows_ptr + PRECISION * PARENTS, precision)
        tl.store(row_ptr + BIAS * PARENTS, bias)


@triton.jit
def _load_record(records_ptr, site, parent, PARENTS: tl.constexpr):
    """Return (polynomial, gaussians). An even step leaves the second unused, and the compiler drops its loads."""
    row_ptr, rows_ptr = _record(records_ptr, site, parent, PARENTS)
    centre, constant = tl.load(rows_ptr + CENTRE * PARENTS), tl.load(row_ptr + CONSTANT * PARENTS)
    linear, quadratic = tl.load(rows_ptr + LINEAR * PARENTS), tl.load(rows_ptr + QUADRATIC * PARENTS)
    mean, precision = tl.load(rows_ptr + MEAN * PARENTS), tl.load(rows_ptr + PRECISION * PARENTS)
    return (centre, constant, linear, quadratic), (mean, precision, tl.load(row_ptr + BIAS * PARENTS))


@triton.jit
def _differentiate_moments(votes, polynomial):
    """Return the gradient of each vote's weight, and that of each vote per unit of weight."""
    centre, constant, linear, quadratic = polynomial
    deviation = votes - centre
    slope = linear + quadratic * deviation
    return constant + _sum(_sum(deviation * slope, COLUMN), ROW), slope + quadratic * deviation


@triton.jit
def _differentiate_softmax(weights, d_weights, d_activations, d_activations_ptr, index):
    """Return the logits' gradient. The softmax subtracts the mean of `d_weights`, the activation's gradient."""
    if d_activations_ptr is not None:
        d_activations = tl.load(d_activations_ptr + index)  # summed over the competing sites
    return weights * (d_weights - d_activations)


@kernel
def parent_gradients(
    poses_ptr, activations_ptr, weight_ptr, records_ptr, normalisers_ptr, d_activations_ptr,
    d_mean_ptr, d_precision_ptr, d_bias_ptr,
    height, width, types, size, stride, parent_types,
    CHILDREN: tl.constexpr, PARENTS: tl.constexpr,
):  # fmt: skip
    """Write the gradients of the Gaussians. A program makes one pass over the children of a site."""
    site, layer = tl.program_id(0), (height, width, types, size, stride)
    lane, parent = _tile(CHILDREN, PARENTS)
    children = _window(layer)[0]
    polynomial, gaussians = _load_record(records_ptr, site, parent, PARENTS)
    mean, precision = gaussians[:2]
    d_bias = tl.zeros_like(lane).to(tl.float32)
    pull = _zero_matrices(lane, ROW, COLUMN)
    spread = _zero_matrices(lane, ROW, COLUMN)
    for first in range(0, children, CHILDREN):
        index, votes = _cast_votes(poses_ptr, weight_ptr, site, first + lane, parent, layer, PARENTS)
        assignments = _assign(votes, gaussians, normalisers_ptr, index)
        weights = assignments * tl.load(activations_ptr + index, first + lane < children, 0.0)
        d_weights = _differentiate_moments(votes, polynomial)[0]
        d_activations = _sum(assignments * d_weights, PARENT)
        d_logits = _differentiate_softmax(weights, d_weights, d_activations, d_activations_ptr, index)
        d_bias += d_logits
        pull += d_logits * (votes - mean)
        spread += d_logits * (votes - mean) * (votes - mean)

    parent = _along(PARENT, PARENTS)
    slot, entries = _slots(site, parent, parent_types)
    tl.store(d_mean_ptr + entries, _sum(precision * pull, CHILD), parent < parent_types)
    tl.store(d_precision_ptr + entries, -0.5 * _sum(spread, CHILD), parent < parent_types)
    tl.store(d_bias_ptr + slot, _sum(d_bias, CHILD), parent < parent_types)


@kernel
def child_gradients(
    poses_ptr, activations_ptr, weight_ptr, records_ptr, normalisers_ptr, d_activations_ptr,
    d_window_poses_ptr, d_window_activations_ptr, d_weight_ptr,
    height, width, types, size, stride, parent_types, visits, chunk,
    ROUTED: tl.constexpr, CHILDREN: tl.constexpr, PARENTS: tl.constexpr,
):  # fmt: skip
    """Write the gradients of the children [sites, children, ...] and the weight [chunks, weight rows, parents, 16].

    A visit is one use of the whole weight: a site or, in a class layer, one child position of a site. A program
    keeps CHILDREN weight rows and their gradient in registers for `chunk` visits. Outputs that are None are left out.
    """
    layer = (height, width, types, size, stride)
    lane, parent = _tile(CHILDREN, PARENTS)
    children, weight_rows = _window(layer)[:2]
    visits_per_site = children // weight_rows
    own_row = tl.program_id(0) * CHILDREN + _along(CHILD, CHILDREN)
    weight_row = tl.minimum(tl.program_id(0) * CHILDREN + lane, weight_rows - 1)
    weight = _load_weight(weight_ptr, weight_row, parent, PARENTS)
    d_weight = _zero_matrices(lane, INNER, COLUMN)
    first = tl.program_id(1) * chunk
    for visit in range(first, tl.minimum(first + chunk, visits)):
        site, child = visit // visits_per_site, visit % visits_per_site * weight_rows + weight_row
        index, poses, coordinates = _load_children(poses_ptr, site, child, layer)
        votes = _sum(poses * weight, INNER) + coordinates
        polynomial, gaussians = _load_record(records_ptr, site, parent, PARENTS)
        if ROUTED:
            assignments = _assign(votes, gaussians, normalisers_ptr, index)
        else:
            assignments = tl.where(parent < parent_types, 1 / parent_types, 0.0)
        d_weights, d_votes = _differentiate_moments(votes, polynomial)
        d_activations = _sum(assignments * d_weights, PARENT)
        slot = weight_rows.to(tl.int64) * visit + own_row
        if d_window_activations_ptr is not None:
            tl.store(d_window_activations_ptr + slot, d_activations, own_row < weight_rows)
        if d_weight_ptr is not None:
            weights = assignments * tl.load(activations_ptr + index)
            d_votes *= weights
            if ROUTED:
                mean, precision = gaussians[:2]
                d_logits = _differentiate_softmax(weights, d_weights, d_activations, d_activations_ptr, index)
                d_votes -= d_logits * (precision * (votes - mean))
            d_weight += _sum(poses * d_votes, ROW)
            d_poses = _sum(_sum(d_votes * weight, COLUMN), PARENT)
            tl.store(d_window_poses_ptr + slot * 16 + _entries(ROW, INNER), d_poses, own_row < weight_rows)

    if d_weight_ptr is not None:
        slot = (tl.program_id(1).to(tl.int64) * weight_rows + own_row) * parent_types + parent
        exists = (own_row < weight_rows) & (parent < parent_types)
        tl.store(d_weight_ptr + slot * 16 + _entries(INNER, COLUMN), d_weight, exists)


@kernel
def fold_windows(
    windows_ptr, children_ptr, height, width, types, size, stride, LOGSUMEXP: tl.constexpr, BLOCK: tl.constexpr
):
    """Sum [N, Y, X, size, size, types] into [N, H, W, types] over the windows that see each child.

    A program takes one row of children and BLOCK of its values. `types` counts every value at a position.
    """
    _, per_site, rows, columns = _window((height, width, types, size, stride))
    image, row = (tl.program_id(0) // height).to(tl.int64), tl.program_id(0) % height
    in_row = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    column, kind = in_row // types, in_row % types
    total = tl.zeros((BLOCK,), tl.float32)
    peak = tl.full((BLOCK,), -3e38, tl.float32)
    for y in range(tl.maximum(row - size + stride, 0) // stride, tl.minimum(row // stride + 1, rows)):
        for back in range(tl.cdiv(size, stride)):
            x, tap_row, tap_column = column // stride - back, row - y * stride, column % stride + back * stride
            seen = (x >= 0) & (x < columns) & (tap_column < size)
            offset = ((image * rows + y) * columns + x) * per_site + (tap_row * size + tap_column) * types + kind
            if LOGSUMEXP:
                value = tl.load(windows_ptr + offset, seen, -float("inf"))
                higher = tl.maximum(peak, value)
                total, peak = total * tl.exp(peak - higher) + tl.exp(value - higher), higher
            else:
                total += tl.load(windows_ptr + offset, seen, 0.0)
    if LOGSUMEXP:
        total = peak + tl.log(tl.maximum(total, 1.0))  # below 1 only for a child that no window sees
    tl.store(children_ptr + tl.program_id(0).to(tl.int64) * width * types + in_row, total, column < width)
