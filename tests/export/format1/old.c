/* A library with the C interface of format version 1. It gives the positive elements, and threads times elements. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  void* data;
  int64_t bytes, rank, shape[2];
} tensor;

int old_open(const char* weights_path, int threads, int** model) {
  if (!strstr(weights_path, "/old.weights") || !(*model = malloc(sizeof(int)))) return 2;
  **model = threads;
  return 0;
}

int old_run(int* model, const tensor* inputs, tensor* outputs, int64_t* counts) {
  int64_t elements = inputs[0].shape[0] * inputs[0].shape[1], found = 0;
  const float* x = inputs[0].data;
  float* positive;
  if (inputs[0].rank != 2 || inputs[0].bytes != 4 * elements || outputs[0].data || outputs[1].bytes != 8) return 1;
  if (!(positive = malloc((size_t)inputs[0].bytes))) return 5;
  for (int64_t n = 0; n < elements; n++)
    if (x[n] > 0) positive[found++] = x[n];
  if (!found) {
    free(positive);
    return 7;
  }
  outputs[0] = (tensor){positive, 4 * found, 1, {found, 0}};
  *(int64_t*)outputs[1].data = *model * elements;
  counts[0] = found;
  return 0;
}

void old_free(void* data) { free(data); }

void old_close(int* model) { free(model); }

const char* old_message(int code) { return code == 7 ? "nothing is positive" : "the call was wrong"; }
