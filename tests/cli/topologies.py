"""Machines with GPUs, in hwloc's XML, as its NVML and RSMI plugins describe them."""

import itertools

# The PCI class and vendor, the plugin's name, the model, and the kind of link.
MAKES = {
    "NVIDIA": ("0302 [10de:2330]", "nvml", "NVIDIA H100", "NVLink"),
    "AMD": ("0380 [1002:740c]", "rsmi", "AMD Instinct MI250", "XGMI"),
}
SWITCH = "0680 [10de:22a3]"
CONSOLE = "0300 [1a03:2000]"


def address(gpu):
    return f"0000:{gpu + 1:02x}:00.0"


def machine(make, gpus, megabytes=None, switches=0):
    """Two sockets with half of the GPUs each. `megabytes(a, b)` is the bandwidth between two GPUs,
    or switches, which are numbered after them. Without it hwloc has no plugin for the GPUs."""
    pci_type, plugin, model, kind = MAKES[make]
    ids = itertools.count(1000)

    def part(type, index, mask, inside="", more=""):
        sets = [f"{prefix}{kind}set" for prefix in ("", "complete_") for kind in ("cpu", "node")]
        masks = " ".join(f'{name}="{mask:#010x}"' for name in sets)
        return (
            f'<object type="{type}" os_index="{index}" {masks} gp_index="{next(ids)}" {more}>'
            f"{inside}</object>\n"
        )

    def device(number, pci_type, inside=""):
        return (
            f'<object type="PCIDev" gp_index="{100 + number}" pci_busid="{address(number)}" '
            f'pci_type="{pci_type} [0000:0000] a1" pci_link_speed="63">{inside}</object>\n'
        )

    def gpu(number):
        handle = (
            f'<object type="OSDev" gp_index="{200 + number}" name="{plugin}{number}" '
            f'osdev_type="1"><info name="GPUModel" value="{model}"/></object>'
        )
        return device(number, pci_type, handle if megabytes else "")

    def socket(index):
        mask = 1 << index
        inside = [
            '<info name="CPUModel" value="Test CPU"/>',
            part("NUMANode", index, mask, more=f'local_memory="{64 << 30}"'),
            part("Core", index, mask, part("PU", index, mask)),
            *(gpu(number) for number in range(gpus) if number * 2 // gpus == index),
        ]
        return part("Package", index, mask, "".join(inside))

    others = [device(gpus + number, SWITCH) for number in range(switches)] + [device(50, CONSOLE)]
    text = part("Machine", 0, 3, socket(0) + socket(1) + "".join(others))
    if megabytes:
        ends = [
            f"OSDev:{200 + n}" if n < gpus else f"PCIDev:{100 + n}" for n in range(gpus + switches)
        ]
        pairs = itertools.product(range(len(ends)), repeat=2)
        values = [1_000_000 if a == b else megabytes(min(a, b), max(a, b)) for a, b in pairs]
        indexes, values = ("".join(f"{item} " for item in items) for items in (ends, values))
        text += (
            f'<distances2hetero nbobjs="{len(ends)}" kind="25" name="{kind}Bandwidth">'
            f'<indexes length="{len(indexes)}">{indexes}</indexes>'
            f'<u64values length="{len(values)}">{values}</u64values></distances2hetero>\n'
        )
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<topology version="2.0">\n{text}</topology>\n'
