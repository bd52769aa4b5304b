/* Each channel's `factors` multiply the first input, the second if there is one, and 65536. */
static void affine(const tensor *first, const tensor *second, const tensor *output, const int32_t *factors) {
    const uint8_t *a = (const uint8_t *)first->values, *b = (const uint8_t *)(second ? second : first)->values;
    uint8_t *RESTRICT values = (uint8_t *)output->values;
    const int count = size_of(output), channels = output->channels;
    for (int channel = 0; channel < channels; channel++, factors += 3) {
        const int32_t of_a = factors[0], of_b = factors[1];
        const int64_t offset = (int64_t)factors[2] * 65536;
        for (int i = channel; i < count; i += channels) {
            values[i] = to_byte(offset + (int64_t)of_a * a[i] + (int64_t)of_b * b[i]);
        }
    }
}
