/* Returns the value that would be at `place` if the values were sorted. It reorders them. */
static float select_value(float *values, int count, int place) {
    int first = 0, last = count - 1;
    while (first < last) {
        const float pivot = values[place];
        int left = first, right = last;
        while (left <= right) {
            while (values[left] < pivot) left++;
            while (values[right] > pivot) right--;
            if (left <= right) {
                const float moved = values[left];
                values[left++] = values[right];
                values[right--] = moved;
            }
        }
        if (right < place) first = left;
        if (place < left) last = right;
    }
    return values[place];
}

/* Scales raw values by their own range. The `outliers` at either end count only where they fill a patch of 3x3, and
   otherwise get a share `headroom` of the range. `copy` has room for the values. */
static void scale_by_own_range(const float *values, const tensor *image, int outliers, float headroom, float *copy) {
    const int count = size_of(image), channels = image->channels, row_length = image->columns * channels;
    memcpy(copy, values, (size_t)count * sizeof(float));
    const float least = select_value(copy, count, 0), most = select_value(copy, count, count - 1);
    float low = select_value(copy, count, outliers), high = select_value(copy, count, count - 1 - outliers);
    for (int row = 0; row + 2 < image->rows; row++) {
        for (int start = 0; start + 2 * channels < row_length; start++) {
            const float *patch = values + row * row_length + start;
            float darkest = patch[0], brightest = patch[0];
            for (int i = 1; i < 9; i++) {
                const float value = patch[i / 3 * row_length + i % 3 * channels];
                darkest = value < darkest ? value : darkest;
                brightest = value > brightest ? value : brightest;
            }
            low = brightest < low ? brightest : low;
            high = darkest > high ? darkest : high;
        }
    }
    const float room = headroom * (high - low);
    const float black = high > low && low - room > least ? low - room : least;
    const float white = high > low && high + room < most ? high + room : most;
    scale_values(values, image, black, white);
}
