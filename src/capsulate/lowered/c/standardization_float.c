/* By the image's own mean and spread, for an image of floats. Each row is summed by itself, which rounds less. */
static void standardize(const tensor *image, const tensor *output) {
    const float *values = (const float *)image->values;
    const int count = size_of(image), row_length = image->columns * image->channels;
    float mean = 0, variance = 0;
    for (int start = 0; start < count; start += row_length) {
        float sum = 0;
        for (int i = start; i < start + row_length; i++) sum += values[i];
        mean += sum / (float)count;
    }
    for (int start = 0; start < count; start += row_length) {
        float sum = 0;
        for (int i = start; i < start + row_length; i++) sum += (values[i] - mean) * (values[i] - mean);
        variance += sum / (float)count;
    }
    const float factor = 1 / sqrtf(variance + 1.0f / (255.0f * 255.0f));
    for (int i = 0; i < count; i++) ((float *)output->values)[i] = (values[i] - mean) * factor;
}
