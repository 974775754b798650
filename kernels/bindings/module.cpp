#include "bindings/common.h"

using namespace longstride;

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // an engine that is never closed lives until the process ends
  bind_weights(m);
  bind_program(m);
  bind_sampling(m);
  bind_lookup(m);
  bind_pictures(m);
}
