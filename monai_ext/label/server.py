"""The ASGI application that `label-serve` starts: MONAI Label's, with error details and without CORS."""

from http import HTTPStatus

from fastapi import Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from monailabel.app import app as application

from monai_ext.errors import InputError, find_input_error


def _handle_input_error(request: Request, error: Exception) -> JSONResponse:
    """Reply with the message of an `InputError`, which a viewer would show as "Internal Server Error"."""
    if (cause := find_input_error(error)) is None:
        raise error
    return JSONResponse({"detail": str(cause)}, HTTPStatus.UNPROCESSABLE_ENTITY)


# MONAI Label lets any web page read the scans, and its setting for allowed origins fails at startup.
application.user_middleware = [item for item in application.user_middleware if item.cls is not CORSMiddleware]
for error_type in (InputError, RuntimeError):  # MONAI wraps a constructor's error in a RuntimeError.
    application.add_exception_handler(error_type, _handle_input_error)
