/* Maps raw values so that `low` becomes 0 and `high` becomes 1, and clips what lies beyond. NaN becomes 0. */
static void scale_values(const float *values, const tensor *image, float low, float high) {
    const int count = size_of(image);
    const float width = high > low ? high - low : 1;
    for (int i = 0; i < count; i++) {
        const float scaled = (values[i] - low) / width;
        const float clipped = scaled > 1 ? 1 : scaled > 0 ? scaled : 0;
        if (image->scale > 0) {
            ((uint8_t *)image->values)[i] = (uint8_t)(clipped * 255 + 0.5f);
        } else {
            ((float *)image->values)[i] = clipped;
        }
    }
}
