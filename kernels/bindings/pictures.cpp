#include "bindings/common.h"
#include "runtime/resize.h"

namespace longstride {
namespace {

template <class Byte>
using PixelArray = nb::ndarray<Byte, nb::shape<-1, -1, 3>, nb::c_contig, nb::device::cpu>;

template <class Byte>
Pixels<Byte> pixels_of(const PixelArray<Byte>& array) {
  return {array.data(), int(array.shape(0)), int(array.shape(1))};
}

}  // namespace

void bind_pictures(nb::module_& m) {
  nb::enum_<Filter>(m, "Filter")
      .value("bilinear", Filter::bilinear)
      .value("bicubic", Filter::bicubic)
      .value("lanczos", Filter::lanczos);
  m.def(
      "resize",
      [](const PixelArray<const uint8_t>& pixels, Filter filter, const PixelArray<uint8_t>& out) {
        resize(pixels_of(pixels), filter, pixels_of(out));
      },
      "pixels"_a, "filter"_a, "out"_a.noconvert(), WithoutGil());
}

}  // namespace longstride
