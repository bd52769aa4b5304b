/* Classifies the images of images.bin, which stands in for a camera: each is a label's four bytes, then its pixels. */
#include <stdio.h>

#include "board.h"
#include "model.h"

static uint64_t workspace[(MODEL_WORKSPACE_BYTES + 7) / 8];
static model_pixel pixels[MODEL_HEIGHT * MODEL_WIDTH * MODEL_CHANNELS];
static float probabilities[MODEL_CLASSES];
static int answer;

static void classify(void) { answer = model_predict(pixels, probabilities, workspace); }

int main(void) {
    FILE *images = fopen("images.bin", "rb"), *classes = fopen("classes.txt", "w");
    FILE *all_probabilities = fopen("probabilities.bin", "wb");
    long count = 0, right = 0, instructions = 0, stack = 0;
    int32_t label;
    if (!images || !classes || !all_probabilities) return 1;
    while (fread(&label, sizeof label, 1, images) && fread(pixels, sizeof pixels, 1, images)) {
        const cost used = measure(classify);
        if (used.instructions > instructions) instructions = used.instructions;
        if (used.stack > stack) stack = used.stack;
        count++, right += answer == label;
        fprintf(classes, "%s\n", answer < 0 ? "none of these" : model_class_names[answer]);
        fwrite(probabilities, sizeof probabilities, 1, all_probabilities);
    }
    printf("%ld of %ld images are right.\n", right, count);
    if (instructions) {
        printf("An image takes at most %ld instructions, and %ld bytes of stack.\n", instructions, stack);
        printf("With the workspace and the image, that is %ld bytes of RAM.\n",
               stack + (long)(sizeof workspace + sizeof pixels + sizeof probabilities));
    }
    return fclose(classes) || fclose(all_probabilities) || !count;
}
