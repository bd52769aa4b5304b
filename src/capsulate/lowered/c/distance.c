/* Squared, from the mean of `features` over positions to that of a class. `pairs` scale and shift each channel. */
static float distance(const tensor *features, const float *pairs, const weight *means, const float *scales, int label) {
    const int channels = features->channels, positions = size_of(features) / channels;
    float total = 0;
    for (int channel = 0; channel < channels; channel++, pairs += 2) {
        float sum = 0;
        for (int position = 0; position < positions; position++) sum += load(features, position * channels + channel);
        const float mean = scales[label] * (float)means[label * channels + channel];
        const float offset = sum / (float)positions * pairs[0] + pairs[1] - mean;
        total += offset * offset;
    }
    return total;
}
