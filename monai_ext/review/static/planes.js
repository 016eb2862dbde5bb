// Three orthogonal planes of one case. Points are voxel indices along the right, anterior and superior axes.

const WINDOWS = [
  { name: "soft tissue", level: 40, width: 400 },
  { name: "liver", level: 80, width: 150 },
  { name: "bone", level: 400, width: 1800 },
  { name: "lung", level: -600, width: 1500 },
];
const MIN_ZOOM = 0.25, MAX_ZOOM = 16, DRAG_THRESHOLD_PX = 4, CROSSHAIR_PX = 14;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// Returns the pixel edges around each label id as a path.
function traceContours(labels, width, height) {
  const paths = new Map();
  const addEdge = (ids, x, y, dx, dy) => {
    for (const id of ids.filter(Boolean)) {
      if (!paths.has(id)) paths.set(id, new Path2D());
      paths.get(id).moveTo(x, y);
      paths.get(id).lineTo(x + dx, y + dy);
    }
  };
  const getLabel = (x, y) => (x < 0 || y < 0 || x === width || y === height ? 0 : labels[y * width + x]);
  for (let y = 0; y <= height; y++) {
    for (let x = 0; x <= width; x++) {
      const label = getLabel(x, y), left = getLabel(x - 1, y), above = getLabel(x, y - 1);
      if (label !== left) addEdge([label, left], x, y, 0, 1);
      if (label !== above) addEdge([label, above], x, y, 1, 0);
    }
  }
  return paths;
}

// One canvas. Both of its axes run against the volume's, which is the radiological convention.
class Plane {
  constructor(viewer, name, axis, directions) {
    Object.assign(this, { viewer, name, axis, directions, slice: null, request: null });
    this.axes = [0, 1, 2].filter((other) => other !== axis);
    this.canvas = document.getElementById(name);
    this.bitmap = new OffscreenCanvas(1, 1);
    new ResizeObserver(() => this.draw()).observe(this.canvas);
    this.canvas.oncontextmenu = (event) => event.preventDefault();
    this.canvas.onpointerdown = (event) => viewer.volume && this.startDrag(event);
    this.canvas.onwheel = (event) => {
      event.preventDefault();
      viewer.activePlane = this;
      // With Shift, some systems report the wheel as horizontal.
      const direction = -Math.sign(event.deltaY || event.deltaX);
      if (event.ctrlKey) viewer.zoomBy(1.1 ** direction);
      else viewer.scrollBy(direction * (event.shiftKey ? 10 : 1));
    };
  }

  get sliceUrl() {
    const { volume, cursor } = this.viewer;
    return volume && `cases/${volume.id}/${volume.version}/slices/${this.axis}/${cursor[this.axis]}`;
  }

  // Resolves once the cursor's slice is drawn. With one request at a time, fast scrolling skips slices.
  async update() {
    this.draw();
    while (this.sliceUrl && this.sliceUrl !== this.slice?.url) {
      await (this.request ??= this.fetchSlice().finally(() => (this.request = null)));
    }
  }

  async fetchSlice() {
    const { volume, cursor } = this.viewer;
    const [url, index, [width, height]] = [this.sliceUrl, cursor[this.axis], this.axes.map((axis) => volume.shape[axis])];
    const buffer = await (await this.viewer.sendRequest(url)).arrayBuffer();
    const contours = traceContours(new Uint8Array(buffer, 2 * width * height), width, height);
    this.slice = { url, volume, index, width, height, contours, hu: new Int16Array(buffer, 0, width * height) };
    this.draw();
  }

  applyWindow() {
    const { slice, viewer: { window } } = this;
    if (slice.window === window) return;
    const image = new ImageData(slice.width, slice.height), pixels = new Uint32Array(image.data.buffer);
    const low = window.level - window.width / 2, gain = 255 / window.width;
    for (let index = 0; index < pixels.length; index++) {
      pixels[index] = 0xff000000 | (0x010101 * Math.round(clamp((slice.hu[index] - low) * gain, 0, 255)));
    }
    Object.assign(this.bitmap, { width: slice.width, height: slice.height }).getContext("2d").putImageData(image, 0, 0);
    slice.window = window;
  }

  // Returns the scale and offset from slice pixels to CSS pixels, for each canvas axis.
  getLayout() {
    const { volume: { shape, spacing }, center, zoom } = this.viewer;
    const sizes = [this.canvas.clientWidth, this.canvas.clientHeight];
    // The fit ignores the scan's length, or the organs of a whole-body scan would be tiny.
    const pixelsPerMm = (zoom * Math.min(...sizes)) / Math.max(shape[0] * spacing[0], shape[1] * spacing[1]);
    return this.axes.map((axis, index) => {
      const scale = pixelsPerMm * spacing[axis], slack = sizes[index] - scale * shape[axis];
      const centered = sizes[index] / 2 - scale * (shape[axis] - 0.5 - center[axis]);
      return { axis, scale, offset: slack > 0 ? slack / 2 : clamp(centered, slack, 0) };
    });
  }

  draw() {
    const { canvas, slice, viewer } = this, { clientWidth: width, clientHeight: height } = canvas;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio, ariaLabel: "" });
    canvas.ariaCurrent = viewer.activePlane === this;
    if (!viewer.volume || slice?.volume !== viewer.volume) return;
    const context = canvas.getContext("2d"), layout = this.getLayout(), [x, y] = layout;
    context.scale(devicePixelRatio, devicePixelRatio);
    this.applyWindow();
    context.drawImage(this.bitmap, x.offset, y.offset, x.scale * slice.width, y.scale * slice.height);

    if (viewer.showsOverlay) {
      const transform = new DOMMatrix([x.scale, 0, 0, y.scale, x.offset, y.offset]);
      const isSelected = (organ) => organ.id === viewer.selectedId;
      for (const organ of viewer.volume.organs.toSorted((a, b) => isSelected(a) - isSelected(b))) {
        if (!slice.contours.has(organ.id)) continue;
        const path = new Path2D();
        path.addPath(slice.contours.get(organ.id), transform);
        Object.assign(context, { strokeStyle: `rgb(${organ.color})`, lineWidth: isSelected(organ) ? 2.5 : 1, lineCap: "square" });
        context.stroke(path);
      }
    }
    // The crosshair is drawn only at the edges, where it hides no anatomy.
    const [cursorX, cursorY] = layout.map(({ axis, scale, offset }) => offset + scale * (viewer.volume.shape[axis] - 0.5 - viewer.cursor[axis]));
    context.fillStyle = "#7fb2f0";
    for (const top of [0, height - CROSSHAIR_PX]) context.fillRect(cursorX - 1, top, 2, CROSSHAIR_PX);
    for (const left of [0, width - CROSSHAIR_PX]) context.fillRect(left, cursorY - 1, CROSSHAIR_PX, 2);

    const { name, level, width: windowWidth } = viewer.window;
    canvas.ariaLabel = `${this.name} ${slice.index + 1}/${viewer.volume.shape[this.axis]}`;
    const captions = [[canvas.ariaLabel, 8, 18], [this.directions[0], 18, height / 2], [this.directions[1], width - 28, height / 2]];
    if (this.axis === 2) captions.push([`${name}, W ${windowWidth} L ${level}, zoom ${viewer.zoom.toFixed(1)}`, 8, height - 8]);
    Object.assign(context, { font: "13px system-ui", fillStyle: "white", strokeStyle: "black", lineWidth: 3, lineJoin: "round" });
    for (const caption of captions) {
      context.strokeText(...caption);
      context.fillText(...caption);
    }
  }

  startDrag(start) {
    const { canvas, viewer } = this, { window, volume: { shape } } = viewer, layout = this.getLayout();
    const toIndex = ({ axis, scale, offset }, position) => shape[axis] - 0.5 - (position - offset) / scale;
    const middle = [canvas.clientWidth / 2, canvas.clientHeight / 2];
    let isDrag = false;
    viewer.activePlane = this;
    canvas.setPointerCapture(start.pointerId);
    canvas.onpointermove = (event) => {
      const deltas = [event.offsetX - start.offsetX, event.offsetY - start.offsetY];
      if (!(isDrag ||= Math.hypot(...deltas) > DRAG_THRESHOLD_PX)) return;
      if (start.button === 2) {
        const [width, level] = [Math.max(1, window.width + 2 * deltas[0]), window.level + deltas[1]].map(Math.round);
        viewer.window = { name: "custom", width, level };
      } else {
        layout.forEach((entry, index) => (viewer.center[entry.axis] = toIndex(entry, middle[index] - deltas[index])));
      }
      viewer.refresh();
    };
    canvas.onlostpointercapture = () => {
      canvas.onpointermove = null;
      if (isDrag || start.button !== 0 || !viewer.volume) return;
      layout.forEach((entry, index) => viewer.moveCursor(entry.axis, toIndex(entry, [start.offsetX, start.offsetY][index])));
      viewer.refresh();
    };
  }
}

export class Viewer {
  constructor(sendRequest, reportError) {
    Object.assign(this, { sendRequest, reportError, volume: null, zoom: 1, window: WINDOWS[0], showsOverlay: true });
    this.planes = [new Plane(this, "axial", 2, "RL"), new Plane(this, "coronal", 1, "RL"), new Plane(this, "sagittal", 0, "AP")];
    this.activePlane = this.planes[0];
  }

  // Shows a case as the server describes it, or nothing if `volume` is null.
  setVolume(volume) {
    this.volume = volume;
    if (!volume) return this.refresh();
    const centers = volume.organs.map((organ) => organ.center).filter(Boolean);
    const getMean = (axis) => centers.reduce((sum, center) => sum + center[axis], 0) / centers.length;
    this.cursor = volume.shape.map((size, axis) => Math.floor(centers.length ? getMean(axis) : size / 2));
  }

  // Resolves once the planes through `organ` are drawn. An absent organ leaves the cursor where it is.
  focusOrgan(organ) {
    this.selectedId = organ.id;
    this.cursor = [...(organ.center ?? this.cursor)];
    this.center = [...this.cursor];
    return this.update();
  }

  update() {
    return Promise.all(this.planes.map((plane) => plane.update()));
  }

  refresh(changes = {}) {
    Object.assign(this, changes).update().catch(this.reportError);
  }

  moveCursor(axis, index) {
    this.cursor[axis] = clamp(Math.round(index), 0, this.volume.shape[axis] - 1);
  }

  scrollBy(sliceCount) {
    if (this.volume) this.moveCursor(this.activePlane.axis, this.cursor[this.activePlane.axis] + sliceCount);
    this.refresh();
  }

  zoomBy(factor) {
    if (this.volume) this.refresh({ zoom: clamp(this.zoom * factor, MIN_ZOOM, MAX_ZOOM), center: [...this.cursor] });
  }

  selectNextWindow() {
    this.refresh({ window: WINDOWS[(WINDOWS.indexOf(this.window) + 1) % WINDOWS.length] });
  }
}
