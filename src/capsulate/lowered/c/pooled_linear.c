/* `weights` are [classes][channels], with a scale for each class. */
static void pooled_linear(const tensor *maps, const tensor *means, const tensor *logits, const weight *weights,
                          const float *scales, const float *biases) {
    const int channels = maps->channels, positions = size_of(maps) / channels;
    float *mean = (float *)means->values;
    for (int channel = 0; channel < channels; channel++) {
        float sum = 0;
        for (int position = 0; position < positions; position++) sum += load(maps, position * channels + channel);
        mean[channel] = sum / (float)positions;
    }
    for (int label = 0; label < logits->channels; label++, weights += channels) {
        float sum = 0;
        for (int channel = 0; channel < channels; channel++) sum += mean[channel] * (float)weights[channel];
        ((float *)logits->values)[label] = sum * scales[label] + biases[label];
    }
}
