typedef struct {
    int window, stride, padding;
} geometry;

/* Copy the values [window][window][channels] under one position of the output, of `bytes` each, into `patch`. */
static void gather(const tensor *input, const tensor *output, const geometry *shape, int position, size_t bytes,
                   uint8_t *patch) {
    const int top = position / output->columns * shape->stride - shape->padding, window = shape->window;
    const int left = position % output->columns * shape->stride - shape->padding;
    const int first = left < 0 ? 0 : left, end = left + window > input->columns ? input->columns : left + window;
    const size_t pixel = bytes * (size_t)input->channels, line = pixel * (size_t)window;
    if (end - first < window || top < 0 || top + window > input->rows) memset(patch, input->zero, line * (size_t)window);
    for (int row = top < 0 ? 0 : top; row < top + window && row < input->rows; row++) {
        memcpy(patch + line * (size_t)(row - top) + pixel * (size_t)(first - left),
               (const uint8_t *)input->values + pixel * (size_t)(row * input->columns + first),
               pixel * (size_t)(end - first));
    }
}
