// Stands in for libamdhip64: it notes each call, and fails the one that a test names.
extern "C" {

struct {
  int failing; // 1 to load, 2 to look up, 3 to launch
  int last_error, loads, launches;
  const unsigned char *image;
  char name[64];
  unsigned shape[7];
  void *function, *stream;
  unsigned long size;
  unsigned char arguments[256];
} seen;

static int status(int step) { return seen.failing == step ? seen.last_error = 200 + step : 0; }

const char *hipGetErrorString(int) { return "as the test asked"; }

int hipGetLastError() {
  const int error = seen.last_error;
  seen.last_error = 0;
  return error;
}

int hipModuleLoadData(void **module, const void *image) {
  seen.image = static_cast<const unsigned char *>(image);
  *module = reinterpret_cast<void *>(0x100000000ul * ++seen.loads);
  return status(1);
}

int hipModuleGetFunction(void **function, void *module, const char *name) {
  __builtin_strncpy(seen.name, name, sizeof seen.name - 1);
  *function = static_cast<char *>(module) + 8;
  return status(2);
}

int hipModuleLaunchKernel(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                          unsigned by, unsigned bz, unsigned lds, void *stream, void **parameters,
                          void **extra) {
  const auto is = [&](int i, long tag) { return extra[i] == reinterpret_cast<void *>(tag); };
  if (parameters || !is(0, 1) || !is(2, 2) || !is(4, 3))
    return 1;
  const unsigned shape[] = {gx, gy, gz, bx, by, bz, lds};
  __builtin_memcpy(seen.shape, shape, sizeof shape);
  seen.function = function;
  seen.stream = stream;
  seen.size = *static_cast<unsigned long *>(extra[3]);
  __builtin_memcpy(seen.arguments, extra[1], seen.size);
  ++seen.launches;
  return status(3);
}
}
