/* By the image's own mean and spread. The sums are of integers, so every processor finds the same. */
static void standardize(const tensor *image, const tensor *output) {
    const uint8_t *pixels = (const uint8_t *)image->values;
    const int count = size_of(image);
    uint64_t sum = 0, squares = 0;
    for (int i = 0; i < count; i++) {
        sum += pixels[i];
        squares += (uint32_t)pixels[i] * pixels[i];
    }
    const uint64_t whole = sum / (uint64_t)count;
    const float rest = (float)(sum - whole * (uint64_t)count) / (float)count, mean = (float)whole + rest;
    const float about_whole = (float)(squares + whole * whole * (uint64_t)count - 2 * whole * sum) / (float)count;
    const float factor = 1 / sqrtf(about_whole - rest * rest + 1);
    for (int i = 0; i < count; i++) {
        const float value = ((float)pixels[i] - mean) * factor;
        if (output->scale > 0) {
            const float level = value / output->scale + ((float)output->zero + 0.5f);
            ((uint8_t *)output->values)[i] = (uint8_t)(level < 0 ? 0 : level > 255 ? 255 : level);
        } else {
            ((float *)output->values)[i] = value;
        }
    }
}
