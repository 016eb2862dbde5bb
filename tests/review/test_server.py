"""The `review` command and its HTTP endpoints."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pytest

from monai_ext.cli.main import main
from monai_ext.errors import InputError
from monai_ext.io.discovery import ScanSource
from monai_ext.results.store.decisions import read_history
from monai_ext.results.store.pseudonyms import PseudonymKey, write_key_fingerprint
from monai_ext.results.store.records import read_record, write_record
from monai_ext.results.store.scan_index import ScanIndex
from monai_ext.review.cases import CaseLoader

pytest.importorskip("uvicorn")


def send_request(cohort, path, method="GET", body=None, headers=None):
    """Return the status, body and headers. A relative `path` starts at the URL that the server printed."""
    url = urlsplit(cohort.url)
    connection = HTTPConnection(url.hostname, url.port, timeout=300)
    connection.request(method, path if path.startswith("/") else url.path + path, body, headers or {})
    response = connection.getresponse()
    result = response.status, response.read(), response.headers
    connection.close()
    return result


def get_case_path(cohort, name):
    cases = json.loads(send_request(cohort, "cases")[1])
    return next(f"cases/{case['id']}" for case in cases if case["name"] == name)


def get_version_path(cohort, name):
    path = get_case_path(cohort, name)
    return f"{path}/{json.loads(send_request(cohort, path)[1])['version']}"


def encode_decision(organ="liver", decision="rejected", comment=""):
    return json.dumps({"organ": organ, "decision": decision, "comment": comment})


@pytest.mark.slow
def test_server_rejects_other_origins_and_invalid_requests(cohort):
    cohort.start_server()
    path, url = get_version_path(cohort, "worst"), urlsplit(cohort.url)
    assert url.hostname == "127.0.0.1"
    for request, expected_status in [
        (["/"], 403),
        (["/cases"], 403),
        ([f"{url.path[:-2]}/cases"], 403),
        (["cases", "GET", None, {"Host": "other.invalid"}], 400),
        (["cases", "GET", None, {"Origin": "http://other.invalid"}], 403),
        ([f"{path}/decisions", "POST", encode_decision(), {"Origin": "null"}], 403),
        (["../api.py"], 404),
        (["cases/..%2Fcases.csv"], 404),
        ([f"{path}/slices/2/40"], 404),
        ([f"{path}/slices/3/0"], 404),
        ([f"{path}/decisions", "POST", "{"], 400),
        ([f"{path}/decisions", "POST", encode_decision(organ="brain")], 400),
        ([f"{path}/decisions", "POST", encode_decision(decision="maybe")], 400),
        ([f"{path}/decisions", "POST", encode_decision(comment="x" * 2001)], 400),
    ]:
        assert send_request(cohort, *request)[0] == expected_status, request
    assert read_history(cohort.results, "worst") == []
    headers = send_request(cohort, "")[2]
    assert (
        "frame-ancestors 'none'" in headers["Content-Security-Policy"]
        and headers["Cache-Control"] == "no-store"
    )
    assert cohort.stop_server() == 0
    imported = re.findall(r"\| +([\w.]+)$", cohort.log_path.read_text(), re.MULTILINE)
    assert "uvicorn" in imported and not {"torch", "monai"} & set(imported)


@pytest.mark.slow
def test_slices_use_radiological_convention_for_any_axis_order(cohort):
    (list_path := cohort.directory / "scans.txt").write_text("scans/mild.nii.gz\nscans/worst.nii.gz\n")
    cohort.start_server(list_path)
    # The liver's rows and columns, counted from the anterior or superior and the right or anterior end.
    planes = [
        (2, 20, (48, 60), np.s_[13:38, 5:30]),
        (1, 20, (40, 60), np.s_[6:24, 5:30]),
        (0, 45, (40, 48), np.s_[6:24, 13:38]),
    ]
    for name in ("mild", "worst"):
        for axis, index, shape, liver in planes:
            content = send_request(cohort, f"{get_version_path(cohort, name)}/slices/{axis}/{index}")[1]
            expected = np.zeros(shape, bool)
            expected[liver] = True
            hu = np.frombuffer(content, "<i2", expected.size).reshape(shape)
            labels = np.frombuffer(content, np.uint8, offset=hu.nbytes).reshape(shape)
            np.testing.assert_array_equal([hu == 140, labels == 3], [expected, expected])


@pytest.mark.slow
def test_concurrent_decisions_are_all_stored(cohort):
    cohort.start_server()
    path, comments = f"{get_version_path(cohort, 'mild')}/decisions", [str(index) for index in range(12)]
    with ThreadPoolExecutor(6) as pool:
        list(
            pool.map(lambda text: send_request(cohort, path, "POST", encode_decision(comment=text)), comments)
        )
    assert {entry["comment"] for entry in read_history(cohort.results, "mild")} == set(comments)


@pytest.mark.slow
def test_changed_scan_is_not_shown_until_restored(cohort):
    path = cohort.scans / "mild.nii.gz"
    original = path.read_bytes()
    path.write_bytes((cohort.scans / "worst.nii.gz").read_bytes())
    cohort.start_server()
    status, message, _ = send_request(cohort, get_case_path(cohort, "mild"))
    assert status == 422 and b"has no scan with the content that was segmented as mild" in message
    path.write_bytes(original)
    assert send_request(cohort, get_case_path(cohort, "mild"))[0] == 200


def test_mri_is_scaled_to_default_window(cohort):
    record = read_record(record_path := cohort.results / "records/mild.json")
    write_record(replace(record, model={"channels": ["T1"]}), record_path)
    case = CaseLoader(cohort.scans, cohort.results).load_case("mild")
    assert (case.image.min(), case.image[tuple(case.centers["liver"])]) == (-160, 240)


def test_pseudonymized_case_is_found_with_its_key(cohort):
    key = PseudonymKey(cohort.directory / "key")
    write_key_fingerprint(cohort.results, key)
    source, _, path_digest = ScanIndex(cohort.scans, key).locate_scan(
        ScanSource("", cohort.scans / "mild.nii.gz")
    )
    record = replace(
        read_record(cohort.results / "records/mild.json"),
        name="case_1",
        source=source,
        path_digest=path_digest,
    )
    (cohort.results / "mild.nii.gz").rename(cohort.results / "case_1.nii.gz")
    write_record(replace(record, file_digests={"case_1.nii.gz": ""}), cohort.results / "records/case_1.json")
    moved_scans = cohort.scans.rename(cohort.directory / "moved")
    case = CaseLoader(moved_scans, cohort.results, key.path).load_case("case_1")
    assert case.image[tuple(case.centers["liver"])] == 140
    with pytest.raises(InputError, match="Specify their --pseudonym_key"):
        CaseLoader(moved_scans, cohort.results)


def test_review_rejects_invalid_arguments(cohort, capsys):
    scans, results = str(cohort.scans), str(cohort.results)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for arguments, expected in [
            ([results, scans], "has no segmented case"),
            ([f"{scans}_missing", results], "scans_missing"),
            ([scans, results, "--port", "70000"], "port 70000"),
            ([scans, results, "--port", str(listener.getsockname()[1])], "Use another --port"),
        ]:
            assert main(["review", *arguments]) != 0
            assert expected in capsys.readouterr().err
