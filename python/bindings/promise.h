// Modules promise that their weights are constant. This makes it true first, in a fraction of the time that Python
// would take over it on every call.
#pragma once

#include "pytorch.h"

namespace gemm8::python {

/// Waits for the device if `tensor` was written since it was last here. False if it cannot be vouched for.
bool settle(nb::handle tensor);
/// `synchronize(device)` waits for a device and returns True, or returns False if it may not wait now.
void set_synchronizer(nb::object synchronize);

}  // namespace gemm8::python
