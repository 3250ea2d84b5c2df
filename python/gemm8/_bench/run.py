"""The results of one `gemm8 bench`, and the file that keeps them."""

import json
import platform
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import gemm8
from gemm8._bench.report import Report
from gemm8._ops import planner

_FORMAT = 1


@dataclass(frozen=True)
class Run:
    machine: str
    hardware: dict[str, Any]
    versions: dict[str, str]
    reports: list[Report] = field(default_factory=list)

    @classmethod
    def start(cls, device: torch.device, *, times_the_cpu: bool) -> "Run":
        processor, threads = torch.cpu.get_capabilities()["cpu_name"], torch.get_num_threads()
        backends = {backend.name: backend.detail for backend in planner.backends() if backend.available}
        gpu = [torch.cuda.get_device_name(device)] if device.type == "cuda" else []
        cpu = [processor, backends["cpu"], f"{threads} threads"] if times_the_cpu or not gpu else []
        return cls(
            ", ".join(gpu + cpu),
            {"device": (gpu + cpu)[0], "processor": processor, "threads": threads, **backends},
            {"gemm8": gemm8.__version__, "torch": str(torch.__version__), "python": platform.python_version()},
        )

    @classmethod
    def load(cls, path: Path) -> "Run":
        try:
            saved = json.loads(path.read_bytes())
            if saved["format"] == _FORMAT:
                reports = [Report.from_json(table) for table in saved["tables"]]
                return cls(saved["machine"], dict(saved["hardware"]), dict(saved["versions"]), reports)
        except OSError as error:
            raise gemm8.Error(f"cannot read {path}: {error.strerror}.") from error
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise gemm8.Error(f"{path} is not the whole output of `gemm8 bench --json`: {cause}.") from error
        raise gemm8.Error(f"{path} has format {saved['format']!r}, but this gemm8 reads {_FORMAT}. Upgrade gemm8.")

    def json(self) -> dict[str, Any]:
        setting = {"machine": self.machine, "hardware": self.hardware, "versions": self.versions}
        return {"format": _FORMAT, **setting, "tables": [report.json() for report in self.reports]}

    @property
    def heading(self) -> str:
        return ", ".join([self.machine, *(f"{name} {version}" for name, version in self.versions.items())])
