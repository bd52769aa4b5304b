/* (first + second) * scale + shift, by channel. There may be no second. */
static void affine(const tensor *first, const tensor *second, const tensor *output, const float *scales,
                   const float *shifts, int relu) {
    float *RESTRICT values = (float *)output->values;
    const int count = size_of(output), channels = output->channels;
    for (int start = 0; start < count; start += channels) {
        for (int channel = 0; channel < channels; channel++) {
            const float sum = load(first, start + channel) + (second ? load(second, start + channel) : 0);
            const float value = sum * scales[channel] + shifts[channel];
            values[start + channel] = relu && value < 0 ? 0 : value;
        }
    }
}
